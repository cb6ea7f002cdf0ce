# Written by benchmarks/fit_nccl.py.
extends: a100-80gb
calibration:
  links:
    - world_size: 2
      all_to_all:
        latency_us: 12.62
        efficiency: 0.4727
      reduce_scatter:
        latency_us: 10.71
        efficiency: 0.4814
      all_gather:
        latency_us: 11.04
        efficiency: 0.4174
      all_reduce:
        latency_us: 11.66
        efficiency: 0.55
      error:
        points: 84
        median: 0.154
        ninetieth_percentile: 0.286
    - world_size: 4
      all_to_all:
        latency_us: 13.68
        efficiency: 0.5472
      reduce_scatter:
        latency_us: 12.46
        efficiency: 0.5719
      all_gather:
        latency_us: 13.32
        efficiency: 0.534
      all_reduce:
        latency_us: 15.84
        efficiency: 0.6113
      error:
        points: 84
        median: 0.123
        ninetieth_percentile: 0.264
    - world_size: 8
      all_to_all:
        latency_us: 14.85
        efficiency: 0.5753
      reduce_scatter:
        latency_us: 16.21
        efficiency: 0.5887
      all_gather:
        latency_us: 17.29
        efficiency: 0.5491
      all_reduce:
        latency_us: 23.97
        efficiency: 0.6254
      error:
        points: 84
        median: 0.132
        ninetieth_percentile: 0.204
sources:
  - Links are fitted to NVIDIA's timings of nccl-tests with NCCL 2.27.3, from aiconfigurator, https://github.com/ai-dynamo/aiconfigurator (Apache-2.0)
assumptions:
  - Only collectives within one host were timed. Lookups and the network are as before.
