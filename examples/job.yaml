# yaml-language-server: $schema=../planner/job.schema.json
tables: mlperf_dlrm_dcnv2.csv
hardware: slow_network.yaml
world_size: 16
batch_size: 4096
optimizer: rowwise_adagrad
use: ["*:fused", data_parallel]
rules:
  cat_0: row_wise
  "cat_2?": table_wise|row_wise
