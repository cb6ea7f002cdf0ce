name: sample
device: cuda
device_memory: 48GiB
host_memory: 512GB
devices_per_host: 4
memory_bandwidth: 864GB/s
host_link_bandwidth: 32GB/s
intra_host_bandwidth: 32GB/s
inter_host_bandwidth: 100Gb/s
sources: [Made up for the tests.]
assumptions: [None.]
