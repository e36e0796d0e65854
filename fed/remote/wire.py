"""Converts a message to and from the bytes that Flower carries. They are safetensors, so reading them runs no code."""

import json

import safetensors
import safetensors.torch
import torch

from fed.federation.messages import Message
from fed.utils.tensor_files import under

PROTOCOL = 2  # increase it when a change to the messages makes older servers or sites incompatible

_VALUES, _TENSORS = "values", "tensors/"


def pack(message: Message) -> bytes:
    """The message as one safetensors file. Its values are encoded as JSON and stored as one more tensor, of bytes."""
    tensors = {_TENSORS + name: tensor.detach().cpu().contiguous().clone() for name, tensor in message.tensors.items()}
    values = torch.frombuffer(bytearray(json.dumps(message.values).encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors | {_VALUES: values})


def unpack(content: bytes) -> Message:
    """The inverse of `pack`. Raises ValueError if the bytes are not a packed message."""
    try:
        tensors = safetensors.torch.load(content)
        return Message(under(_TENSORS, tensors), {**json.loads(tensors[_VALUES].numpy().tobytes())})
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError("it is not a message of fedprompt's") from error
