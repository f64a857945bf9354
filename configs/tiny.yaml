# The 380m recipe at a size for a CPU. The vocabulary comes from the data.
run:
  dir: runs/tiny
data:
  path: data/tiny
model:
  d_model: 128
  n_layers: 3
  n_heads: 4
  n_kv_heads: 2
  head_dim: 32
  ffn_dim: 384
  seq_len: 128
diffusion:
  canvas_len: 16
train:
  steps: 600
  global_batch_size: 16
  micro_batch_size: 16
optimizer:
  lr: 3.0e-3
  warmup_steps: 40
checkpoint:
  every: 200
eval:
  every: 200
