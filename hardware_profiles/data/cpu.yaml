name: cpu
device: cpu
host_memory: 128GiB
devices_per_host: 8
memory_bandwidth: 51GiB/s
intra_host_bandwidth: 5GB/s
inter_host_bandwidth: 10Gb/s
sources:
  - "torchrec's planner constants, for the memory size and bandwidth"
assumptions:
  - "The ranks of a host share its memory."
  - "Both link speeds are round guesses for gloo. Neither was measured."
