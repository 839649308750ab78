"""llama.cpp's logprobs for given tokens, through its C library. Its programs take only text."""

import ctypes
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

LIBRARY = Path(sys.prefix) / "lib" / "libllama.so"
MAX_TOKENS = 512  # its default context
Logger = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
SILENCE = Logger(lambda *_: None)


class Defaults(ctypes.Structure):
    """Room for a struct of parameters, which is only handed back."""

    _fields_ = [("bytes", ctypes.c_uint64 * 128)]


class Batch(ctypes.Structure):
    _fields_ = [
        ("count", c_int32),
        ("tokens", POINTER(c_int32)),
        *[(unused, c_void_p) for unused in ("embeddings", "positions", "sequence_counts", "sequences")],
        ("wanted", POINTER(c_int8)),
    ]


class LlamaCpp:
    def __init__(self, file, library=LIBRARY):
        self._library = ctypes.CDLL(str(library))
        self._call("log_set", None, SILENCE, None)
        self._call("backend_init", None)
        defaults = self._call("model_default_params", Defaults)
        self._model = c_void_p(self._call("model_load_from_file", c_void_p, bytes(file), defaults))
        assert self._model, f"llama.cpp cannot load {file}"
        defaults = self._call("context_default_params", Defaults)
        self._context = c_void_p(self._call("init_from_model", c_void_p, self._model, defaults))
        self._call("set_n_threads", None, self._context, 1, 1)
        self._width = self._call(
            "vocab_n_tokens", c_int32, c_void_p(self._call("model_get_vocab", c_void_p, self._model))
        )

    def _call(self, name, result, *arguments):
        function = self._library[f"llama_{name}"]
        function.restype = result
        return function(*arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._call("free", None, self._context)
        self._call("model_free", None, self._model)

    def logprobs(self, tokens):
        """Row i is the prediction from tokens[: i + 1]."""
        count = len(tokens)
        assert count <= MAX_TOKENS
        self._call("memory_clear", None, c_void_p(self._call("get_memory", c_void_p, self._context)), c_bool(True))
        batch = Batch(count, (c_int32 * count)(*tokens), wanted=(c_int8 * count)(*[1] * count))
        assert self._call("decode", c_int32, self._context, batch) == 0
        logits = self._call("get_logits", POINTER(c_float), self._context)
        return log_softmax(np.ctypeslib.as_array(logits, (count, self._width)), axis=-1)
