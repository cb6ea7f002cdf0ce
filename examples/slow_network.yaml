extends: a100-80gb
inter_host_bandwidth: 100Gb/s
assumptions: [Each GPU has a 100 Gb/s share of its host's network.]
