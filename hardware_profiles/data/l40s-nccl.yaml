# Written by benchmarks/fit_nccl.py.
extends: l40s
calibration:
  links:
    - world_size: 2
      all_to_all:
        latency_us: 9.497
        efficiency: 0.6537
      reduce_scatter:
        latency_us: 6.211
        efficiency: 0.5474
      all_gather:
        latency_us: 7.195
        efficiency: 0.5734
      all_reduce:
        latency_us: 6.999
        efficiency: 0.5903
      error:
        points: 84
        median: 0.087
        ninetieth_percentile: 0.271
    - world_size: 4
      all_to_all:
        latency_us: 9.751
        efficiency: 0.1403
      reduce_scatter:
        latency_us: 8.472
        efficiency: 0.1487
      all_gather:
        latency_us: 8.849
        efficiency: 0.1466
      all_reduce:
        latency_us: 11.5
        efficiency: 0.1598
      error:
        points: 84
        median: 0.035
        ninetieth_percentile: 0.192
    - world_size: 8
      all_to_all:
        latency_us: 11.33
        efficiency: 0.03751
      reduce_scatter:
        latency_us: 13.89
        efficiency: 0.04839
      all_gather:
        latency_us: 13.39
        efficiency: 0.03712
      all_reduce:
        latency_us: 21.99
        efficiency: 0.0464
      error:
        points: 84
        median: 0.078
        ninetieth_percentile: 0.503
sources:
  - Links are fitted to NVIDIA's timings of nccl-tests with NCCL 2.27.3, from aiconfigurator, https://github.com/ai-dynamo/aiconfigurator (Apache-2.0)
assumptions:
  - Only collectives within one host were timed. Lookups and the network are as before.
