import pickle
import threading
from functools import cache
from io import BytesIO
from types import SimpleNamespace

import numpy as np

from sotlab.execution.pickling import pickle_in_chunks
from sotlab.structures.mask_kernels import decode_masks


def create_loader(chunks):
    """Return a cached function that loads one of `chunks` by its index."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, location):
            return load_chunk(location[0])[location[1]]

    @cache
    def load_chunk(index):
        return Unpickler(BytesIO(chunks[index])).load()

    return load_chunk


def test_nested_and_cyclic_objects_stay_shared():
    array, node = np.ones(2), SimpleNamespace()
    node.children = [node, array]
    chunks, errors = pickle_in_chunks([{"node": node}, node.children, (array,), 1])
    first, second, third, fourth = map(create_loader(chunks), range(4))
    assert first["node"].children is second and second[0] is first["node"] and second[1] is third[0]
    assert (fourth, errors) == (1, {})


def test_functions_of_a_script_keep_common_globals():
    namespace = {"__name__": "__main__", "count": 0}
    exec("def increment():\n    global count\n    count += 1\ndef get_count(): return count", namespace)
    chunks, _ = pickle_in_chunks([namespace["increment"], namespace["get_count"]])
    increment, get_count = map(create_loader(chunks), range(2))
    increment()
    assert get_count() == 1


def test_unpicklable_value_does_not_affect_one_that_it_references():
    settings = {"step": 2}
    chunks, errors = pickle_in_chunks([[settings, threading.Lock()], settings])
    assert list(errors) == [0] and create_loader(chunks)(1) == settings


def test_importable_kernel_is_pickled_by_reference():
    (chunk,), errors = pickle_in_chunks([decode_masks])
    assert pickle.loads(chunk) is decode_masks and len(chunk) < 100 and not errors
