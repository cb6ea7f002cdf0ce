device: cpu
host_memory: 128GiB
memory_bandwidth: 51GiB/s
intra_host_bandwidth: 5GB/s
inter_host_bandwidth: 1.25GB/s
calibration:
  device: cpu
  links:
    - world_size: 2
      all_to_all:
        latency_us: 136.4
        efficiency: 0.2829
      reduce_scatter:
        latency_us: 233.6
        efficiency: 0.08055
      all_gather:
        latency_us: 218.5
        efficiency: 0.1356
      all_reduce:
        latency_us: 352.3
        efficiency: 0.2356
      error:
        points: 36
        median: 0.222
        ninetieth_percentile: 0.487
  steps:
    ns:
      step: 1067000.0
      table: 85400.0
      batch_id: 17.56
      batch_output: 1.096
      exchanged_type: 3203000.0
      replicated_type: 925300.0
      column_type: 819400.0
      host_type: 268200.0
      sequence_type: 1383000.0
      shard: 19990.0
      bag: 42.73
      id: 13.87
      weighted_id: 99.5
      read: 0.2182
      weighted_read: 0.6026
      write: 1.035
      sequence_write: 3.152
      cold_row: 179.8
      update: 1.052
      stateful_row: 5.933
      element_state: 4.109
      row_state: 0.1502
      half_update: 3.38
      dense_gradient: 0.6417
      column_id: 9.826
      row_id: 28.04
      output: 2.356
      column_output: 4.973
      column_sequence: 5.507
      row_sequence: 6.214
      replica: 2.316
      replica_element_state: 3.42
      replica_row_state: 2.211
    error:
      points: 213
      median: 0.147
      ninetieth_percentile: 0.551
    lookup_error:
      points: 399
      median: 0.177
      ninetieth_percentile: 0.805
sources:
  - torchrec's planner constants, for the memory size and bandwidth
  - shardplan calibrate, on 2 x cpu, 1 thread(s) each, torch 2.13.0+cpu, torchrec 1.8.0
assumptions:
  - The ranks of a host share its memory.
  - Both link speeds are round guesses for gloo. Neither was measured.
