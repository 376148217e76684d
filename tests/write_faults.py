"""Injects a kill and a failed write at every file operation of one call, without repeating the work before it."""

import errno
import os
import shutil
import sys
import warnings
from pathlib import Path

_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"}
_listeners = []


def _dispatch_event(event, arguments):
    if _listeners and event in _EVENTS:
        listener = _listeners.pop()  # The listener's own file operations are not reported.
        try:
            listener(event, arguments)
        finally:
            if listener.process_id == os.getpid():
                _listeners.append(listener)


sys.addaudithook(_dispatch_event)


def read_tree(root):
    """Return the content of each file under `root`, and None for each directory, by relative path."""
    tree = {}
    for parent, directories, files in os.walk(root):
        prefix = parent[len(str(root)) + 1 :]
        tree |= {os.path.join(prefix, name): None for name in directories}
        tree |= {os.path.join(prefix, name): Path(parent, name).read_bytes() for name in files}
    return tree


def restore_tree(root, tree, current_tree=None):
    current_tree = read_tree(root) if current_tree is None else current_tree
    for name in sorted(current_tree.keys() - tree.keys(), reverse=True):
        (shutil.rmtree if current_tree[name] is None else os.unlink)(root / name)
    for name, content in sorted(tree.items()):
        if content is None:
            (root / name).mkdir(exist_ok=True)
        elif current_tree.get(name) != content:
            (root / name).write_bytes(content)


class FaultInjector:
    """Collects in `trees` every distinct content of `root` that a fault in `run_command` can leave.

    A kill before an operation leaves the tree as it is at that moment. For a failure, a forked child raises ENOSPC
    from the operation and runs to its end, and the parent then restores the tree and continues.
    """

    def __init__(self, root):
        self.root, self.trees, self.process_id = root, [], os.getpid()

    def run_command(self, command):
        _listeners.append(self)
        try:
            command()
        finally:
            if os.getpid() != self.process_id:
                os._exit(0)
            _listeners.clear()

    def __call__(self, event, arguments):
        if not str(arguments[0]).startswith(str(self.root)):
            return
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event == "os.mkdir" and os.path.isdir(arguments[0]):
            return
        if event in ("os.remove", "shutil.rmtree") and not os.path.exists(arguments[0]):
            return
        killed_tree = read_tree(self.root)
        self._record_tree(killed_tree)
        if str(arguments[0]).startswith(str(self.root / "trials")):  # A fork is slow, and a trial is a `train` run.
            return
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child_id = os.fork()
        except RuntimeError:  # filelock forbids a fork while it opens a lock file, so only the kill is tested there.
            return
        if child_id == 0:
            # An error that the command tolerates would be followed by the rest of its work, which starts with a mkdir.
            sys.addaudithook(_exit_before_mkdir)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.waitpid(child_id, 0)
        failed_tree = read_tree(self.root)
        restore_tree(self.root, killed_tree, failed_tree)
        self._record_tree(failed_tree)

    def _record_tree(self, tree):
        if tree not in self.trees:
            self.trees.append(tree)


def _exit_before_mkdir(event, arguments):
    if event == "os.mkdir":
        os._exit(0)
