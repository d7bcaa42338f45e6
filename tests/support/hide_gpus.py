"""The server that forks the ranks imports this first. Importing torchao would start CUDA, which no fork survives."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""
