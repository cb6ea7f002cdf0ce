# Written by benchmarks/fit_nccl.py.
extends: b200
calibration:
  links:
    - world_size: 2
      all_to_all:
        latency_us: 11.09
        efficiency: 0.3326
      reduce_scatter:
        latency_us: 9.639
        efficiency: 0.41
      all_gather:
        latency_us: 9.814
        efficiency: 0.438
      all_reduce:
        latency_us: 10.95
        efficiency: 0.5334
      error:
        points: 84
        median: 0.083
        ninetieth_percentile: 0.255
    - world_size: 4
      all_to_all:
        latency_us: 11.71
        efficiency: 0.4813
      reduce_scatter:
        latency_us: 12.56
        efficiency: 0.5599
      all_gather:
        latency_us: 12.66
        efficiency: 0.569
      all_reduce:
        latency_us: 16.28
        efficiency: 0.6333
      error:
        points: 84
        median: 0.109
        ninetieth_percentile: 0.287
    - world_size: 8
      all_to_all:
        latency_us: 13.14
        efficiency: 0.5306
      reduce_scatter:
        latency_us: 17.67
        efficiency: 0.6172
      all_gather:
        latency_us: 18.47
        efficiency: 0.6209
      all_reduce:
        latency_us: 27.02
        efficiency: 0.6418
      error:
        points: 84
        median: 0.113
        ninetieth_percentile: 0.27
sources:
  - Links are fitted to NVIDIA's timings of nccl-tests with NCCL 2.29.2, from aiconfigurator, https://github.com/ai-dynamo/aiconfigurator (Apache-2.0)
assumptions:
  - Only collectives within one host were timed. Lookups and the network are as before.
