name: ascend-910b
device: npu
device_memory: 64GiB
host_memory: 1TiB
devices_per_host: 8
memory_bandwidth: 1600GB/s
host_link_bandwidth: 31GB/s
intra_host_bandwidth: 196GB/s
inter_host_bandwidth: 25GB/s
supported:
  pairs: ["row_wise:fused", "data_parallel:dense"]
  mix_types: false
  rule_fields: [sharding_types, compute_kernels]
  widest_fused_shard: 4096
  limits:
    hosts: {max: 1}
    world_size: {max: 8}
    batch_size: {max: 1000000}
    tables: {max: 10000}
    num_embeddings: {max: 1000000000}
    embedding_dim: {min: 8, max: 4096, multiple_of: 8}
    dtypes: [fp32]
    weighted: false
    name_characters: "A-Za-z0-9_"
sources:
  - "The documentation of Ascend's Rec SDK Torch, for all that is supported"
  - "Third-party listings, for the memory and the speeds"
assumptions:
  - "The memory and the speeds are unconfirmed peaks, per direction and per device."
  - "The 392 GB/s quoted within a host counts both directions."
  - "The quoted capacity is read as GiB."
  - "Host memory is 128 GiB a device, torchrec's default."
  - "The SDK says that sharding types cannot be used together. One page may mean within a table; the strict reading is taken."
  - "Time and memory follow the formulas for GPUs. Nothing has run on an NPU."
