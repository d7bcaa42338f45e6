"""The shards layout: a directory of safetensors files, with an index and a manifest."""
