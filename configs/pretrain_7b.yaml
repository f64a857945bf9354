# 7.0B parameters on 147B tokens, for 16 or more 80 GiB cards.
run:
  dir: runs/7b
data:
  path: data/pretrain
model:
  d_model: 4096
  n_layers: 32
  n_heads: 32
  n_kv_heads: 8
  head_dim: 128
  ffn_dim: 13824
  seq_len: 4096
  vocab_size: 50257
  qk_norm: true
train:
  steps: 70000
  global_batch_size: 512
  micro_batch_size: 2
optimizer:
  lr: 2.0e-4
  warmup_steps: 2000
parallel:
  zero_stage: 2
