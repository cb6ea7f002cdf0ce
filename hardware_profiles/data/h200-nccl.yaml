# Written by benchmarks/fit_nccl.py.
extends: h200
calibration:
  links:
    - world_size: 2
      all_to_all:
        latency_us: 8.312
        efficiency: 0.5602
      reduce_scatter:
        latency_us: 5.846
        efficiency: 0.4551
      all_gather:
        latency_us: 5.917
        efficiency: 0.4743
      all_reduce:
        latency_us: 6.953
        efficiency: 0.5898
      error:
        points: 84
        median: 0.136
        ninetieth_percentile: 0.283
    - world_size: 4
      all_to_all:
        latency_us: 8.603
        efficiency: 0.6058
      reduce_scatter:
        latency_us: 7.764
        efficiency: 0.608
      all_gather:
        latency_us: 8.234
        efficiency: 0.6032
      all_reduce:
        latency_us: 10.66
        efficiency: 0.6863
      error:
        points: 84
        median: 0.112
        ninetieth_percentile: 0.261
    - world_size: 8
      all_to_all:
        latency_us: 9.993
        efficiency: 0.6078
      reduce_scatter:
        latency_us: 11.93
        efficiency: 0.6735
      all_gather:
        latency_us: 12.9
        efficiency: 0.6607
      all_reduce:
        latency_us: 18.16
        efficiency: 0.851
      error:
        points: 84
        median: 0.117
        ninetieth_percentile: 0.235
sources:
  - Links are fitted to NVIDIA's timings of nccl-tests with NCCL 2.29.2, from aiconfigurator, https://github.com/ai-dynamo/aiconfigurator (Apache-2.0)
assumptions:
  - Only collectives within one host were timed. Lookups and the network are as before.
