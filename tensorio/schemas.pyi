# For type checking in a clone, where `schemas/` lies beside this package. Not installed.
from schemas import barracuda as barracuda
from schemas import fields as fields
from schemas import gguf as gguf
from schemas import ncnn as ncnn
from schemas import netpbm as netpbm
from schemas import npy as npy
from schemas import npz as npz
from schemas import onnx as onnx
from schemas import safetensors as safetensors
from schemas import tfjs as tfjs
from schemas import unreal as unreal
