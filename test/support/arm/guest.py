"""Runs on the emulated core: loads a module, and makes the calls that arrive on standard input."""

import os
import pickle
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import ExtensionFileLoader

import host_memory

path, memory = sys.argv[1:]
name = os.path.basename(path).partition(".")[0]  # noqa: PTH119 (pathlib is slow to import here)
loader = ExtensionFileLoader(name, path)
objects = {0: loader.create_module(ModuleSpec(name, loader, origin=path))}
loader.exec_module(objects[0])
host_memory.attach(int(memory))


class Requests(pickle.Unpickler):
    def persistent_load(self, address):
        found = objects[address[0]]
        for name in address[1]:
            found = getattr(found, name)
        return found


answer = None
while True:
    sys.stdout.buffer.write(pickle.dumps(answer))
    sys.stdout.buffer.flush()
    try:
        number, dropped, function, args, kwargs = Requests(sys.stdin.buffer).load()
    except EOFError:
        os._exit(0)
    for each in dropped:
        del objects[each]
    try:
        answer = "value", (result := function(*args, **kwargs))
        if type(result).__module__ != "builtins":
            answer, objects[number] = ("kept", None), result
    except Exception as error:
        answer = "error", error
    host_memory.write_back()
