# Written by benchmarks/fit_nccl.py.
extends: h100
calibration:
  links:
    - world_size: 2
      all_to_all:
        latency_us: 8.158
        efficiency: 0.5414
      reduce_scatter:
        latency_us: 6.01
        efficiency: 0.4429
      all_gather:
        latency_us: 6.01
        efficiency: 0.4645
      all_reduce:
        latency_us: 6.927
        efficiency: 0.5724
      error:
        points: 84
        median: 0.143
        ninetieth_percentile: 0.312
    - world_size: 4
      all_to_all:
        latency_us: 8.672
        efficiency: 0.5651
      reduce_scatter:
        latency_us: 7.85
        efficiency: 0.5936
      all_gather:
        latency_us: 8.151
        efficiency: 0.5885
      all_reduce:
        latency_us: 10.59
        efficiency: 0.6807
      error:
        points: 84
        median: 0.121
        ninetieth_percentile: 0.268
    - world_size: 8
      all_to_all:
        latency_us: 9.664
        efficiency: 0.6023
      reduce_scatter:
        latency_us: 11.01
        efficiency: 0.6645
      all_gather:
        latency_us: 11.89
        efficiency: 0.6379
      all_reduce:
        latency_us: 17.48
        efficiency: 0.8306
      error:
        points: 84
        median: 0.112
        ninetieth_percentile: 0.26
sources:
  - Links are fitted to NVIDIA's timings of nccl-tests with NCCL 2.29.2, from aiconfigurator, https://github.com/ai-dynamo/aiconfigurator (Apache-2.0)
assumptions:
  - Only collectives within one host were timed. Lookups and the network are as before.
