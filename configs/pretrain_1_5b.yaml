# 1.5B parameters on 31B tokens. It fits one 80 GiB card; every width suits all FP8 recipes.
run:
  dir: runs/1_5b
data:
  path: data/pretrain
model:
  d_model: 2048
  n_layers: 28
  n_heads: 16
  n_kv_heads: 4
  head_dim: 128
  ffn_dim: 6400
  seq_len: 4096
  vocab_size: 50257
  qk_norm: true
train:
  steps: 60000
  global_batch_size: 128
  micro_batch_size: 4
optimizer:
  lr: 3.0e-4
  warmup_steps: 2000
