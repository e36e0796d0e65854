"""A message as the bytes that Flower carries: one safetensors file, so that reading it runs no code."""

import json

import safetensors
import safetensors.torch
import torch

from fed.federation.messages import Message
from fed.utils.tensor_files import under

PROTOCOL = 1  # raised when a server and a site of different releases could no longer understand each other

_VALUES, _TENSORS = "values", "tensors/"


def pack(message: Message) -> bytes:
    tensors = {_TENSORS + name: tensor.detach().cpu().contiguous().clone() for name, tensor in message.tensors.items()}
    values = torch.frombuffer(bytearray(json.dumps(message.values).encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors | {_VALUES: values})


def unpack(content: bytes) -> Message:
    """Raises ValueError for anything else."""
    try:
        tensors = safetensors.torch.load(content)
        return Message(under(_TENSORS, tensors), {**json.loads(tensors[_VALUES].numpy().tobytes())})
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError("it is not a message of fedprompt's") from error
