"""Keeps Ray from opening a socket toward a public resolver in order to find its own address."""

import os
import sys
from importlib.machinery import PathFinder


class Patcher:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "ray._common.network_utils":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.node_ip_address_from_perspective = lambda *_: os.environ["TEST_NODE_ADDRESS"]

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Patcher)
