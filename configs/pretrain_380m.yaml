# 343,282,688 parameters on 8.0B tokens. "380m" is the preset's traditional name.
run:
  dir: runs/380m
data:
  path: data/pretrain
model:
  d_model: 1024
  n_layers: 24
  n_heads: 16
  n_kv_heads: 4
  head_dim: 64
  ffn_dim: 3072
  seq_len: 4096
  vocab_size: 50257
diffusion:
  canvas_len: 256
  steps: 16
  self_cond_p: 0.5
train:
  steps: 61000
  global_batch_size: 32
  micro_batch_size: 8
optimizer:
  lr: 3.0e-4
  warmup_steps: 2000
