"""Following one run, and telling its inputs from its own outputs when it has ended."""

# ruff: noqa: PTH109, PTH110, PTH111, PTH112, PTH114, PTH119, PTH120, PTH122
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from workbench.core.catalogue import catalogue
from workbench.core.files import PACKAGE_FOLDER
from workbench.core.manifest import Manifest
from workbench.core.provenance import hash_of, package_hash
from workbench.runner.inputs import hook, places, states
from workbench.runner.inputs.hook import ABSENT, FOLDER, absolute, counts, signature
from workbench.runner.inputs.states import CHANGED, UNREAD
from workbench.runner.inputs.watch import Watch
from workbench.runner.studies import Study

_MOST_HASHED_BYTES = 2**30  # in a run, smallest files first; the others are judged by size and time
_MOST_FILES_BY_NAME = 200  # in a folder, with one suffix; more become one entry
_VARIABLE = re.compile(r"""(?:(?:environ(?:\.\w+)?|getenv)[\[(]\s*["']|\$\{?)([A-Za-z_]\w*)""")
_SHELLS_OWN_VARIABLES = {"_", "PWD", "OLDPWD", "SHLVL"}
_LOG_SUFFIXES = {".db": "-wal", ".sqlite": "-wal", ".sqlite3": "-wal", ".duckdb": ".wal"}
_LOST = "0 0 0"  # the signature of a file that was read out of the hook's sight, and has changed since


def _parents(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _is_file(found: str) -> bool:
    return found not in (ABSENT, FOLDER, "")


def _group(path: str) -> str:
    return f"{os.path.dirname(path)}/*{os.path.splitext(path)[1]}"


def _data_folder() -> str:
    return absolute(os.path.expanduser(os.environ.get("WORKBENCH_DATA", "")))


class Recorder:
    """Make one before the kernel starts, with `scratch` on its PYTHONPATH. Close its `watch` at the end."""

    def __init__(self, study: Study, values: Mapping[str, Any], run_folder: Path, scratch: Path) -> None:
        self._study, self._scratch, self._scope = study, scratch, places.scope(scratch, run_folder)
        self._out = absolute(str(run_folder.parents[1]))
        self._bookkeeping = tuple(f"{self._out}/{start}" for start in (f"{study.name}/", "sweeps/", "."))
        self._never_inputs = (f"{PACKAGE_FOLDER}/", *self._bookkeeping)
        self._started_ns = run_folder.stat().st_ctime_ns  # by the file system's clock
        # By path, in order: "read", "watched" (read, says the watch), "look" or "write", and the signature.
        self._events: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._notes: dict[str, dict[str, str]] = defaultdict(dict)  # the other events' details, by kind
        named = {
            name: list(places.paths_in_value(value)) for name, value in values.items() if name != "scale"
        }
        self._named = {path: places.tree(path) for paths in named.values() for path in paths}
        self.parameter_hashes = {
            f"parameter:{name}": found[0] if len(found) == 1 else hash_of(found)
            for name, paths in named.items()
            if (found := [self._named_hash(path) for path in paths])
        }
        shutil.copyfile(hook.__file__, scratch / "sitecustomize.py")
        rules = (f"{'+' if wanted else '-'}{start}\0" for start, wanted in self._scope.items())
        (scratch / hook.SCOPE_NAME).write_bytes(os.fsencode("".join(rules)))
        (scratch / hook.JOURNAL_NAME).touch()
        self.watch = Watch(os.getcwd(), self._is_worth_watching)

    def _named_hash(self, path: str) -> str:
        if self._named[path][path] != FOLDER:
            return states.file_state(path)
        sizes_and_times = {os.path.relpath(each, path): found for each, found in self._named[path].items()}
        return hash_of(sizes_and_times)

    def _is_worth_watching(self, folder: str) -> bool:
        is_environment = any(os.path.exists(f"{folder}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))
        is_ours = folder in (self._out, *places.roots().values())
        return counts(folder, self._scope) and not (is_environment or is_ours or Path(folder).name[0] == ".")

    def complete(self, manifest: Manifest) -> None:
        """Add `inputs` to the manifest of the ended run, unless its journal is lost."""
        if not self._read_journal():
            return
        manifest["code"].update(self._take_packages(manifest))
        written = {path for path, events in self._events.items() if "write" in dict(events)}
        written |= self._notes["make"].keys()
        unlisted = {*self._left_out_of_listings(written), f"{self._out}/sweeps"}
        written |= self.watch.written_first
        code, commands = self._users_code(".py"), "\n".join([*self._notes["command"], *self._notes["shell"]])
        self._add_unseen_listings(f"{code}\n{commands}", written)
        self._add_unseen_reads(manifest, code, commands, written)
        files, outputs = self._inputs_and_outputs(manifest)
        groups = self._take_groups(files, written)
        files = {path: signature(path) for path in self._notes["link"].keys() - written} | files
        files, outputs = self._hashed(files), self._hashed(outputs)
        unlisted.update(outputs)
        listings = {
            folder: states.listing_state(folder, filter(None, names.split("/")), unlisted)
            for folder, names in self._notes["list"].items()
            if not self._is_in_own_folder(folder)
        }
        outputs = {path: UNREAD for path in unlisted if os.path.dirname(path) in listings} | outputs
        roots = places.roots()
        for path, state in files.items():  # so that `key` follows them
            if "read" in dict(self._events[path]) and (name := places.name_of(path, roots))[0] != "<":
                manifest["code" if path.endswith(".py") else "data"][f"file:{name}"] = state
        by_path = {"files": files, "groups": groups, "listings": listings, "outputs": outputs}
        search_path = states.search_path()
        added = [folder for folder in self._notes["search"] if folder not in search_path]
        in_text = _VARIABLE.findall(f"{self._users_code('.py', '.sh')}\n{commands}")
        variables = sorted({*self._notes["variable"], *in_text} - _SHELLS_OWN_VARIABLES)
        manifest["inputs"] = {
            **{
                kind: dict(sorted((places.name_of(path, roots), state) for path, state in found.items()))
                for kind, found in by_path.items()
            },
            "import_folders": [places.name_of(folder, roots) for folder in added],
            "modules": self._modules([*added, *search_path]),
            "variables": {name: states.variable_state(name) for name in variables},
        }

    def _read_journal(self) -> bool:
        try:
            fields = iter(os.fsdecode((self._scratch / hook.JOURNAL_NAME).read_bytes()).split("\0"))
        except OSError:
            return False
        for kind, what, detail in zip(fields, fields, fields, strict=False):
            if kind in ("look", "list") and f"{what}/".startswith(self._bookkeeping):
                continue
            if kind in ("read", "look", "write"):
                self._events[what].append((kind, detail))
            else:
                self._notes[kind].setdefault(what, detail)
        return "start" in self._notes

    def _is_new(self, found: str) -> bool:
        return _is_file(found) and int(found.split()[1]) >= self._started_ns

    def _is_in_own_folder(self, path: str) -> bool:
        return not self._notes["make"].keys().isdisjoint([path, *_parents(path)])

    def _left_out_of_listings(self, written: set[str]) -> Iterator[str]:
        """Its own files, except in a folder of inputs that it listed, where the next run would find them."""
        for path in written:
            folder, name = os.path.split(path)
            is_left_out = folder == os.getcwd() or folder in written or folder not in self._notes["list"]
            if is_left_out or not (
                folder in self._notes["list in full"]
                or os.path.isdir(path)
                or any(fnmatch(name, pattern) for pattern in self._notes["pattern"])
            ):
                yield path

    def _take_packages(self, manifest: Manifest) -> dict[str, str]:
        """The workbench's subpackages that any process used. One hash stands for all files of each."""
        hashes = {}
        for package in sorted(path.parent for path in PACKAGE_FOLDER.glob("*/__init__.py")):
            is_used = package.name in manifest["code"]
            for found in (self._events, self._notes["list"]):
                for path in [path for path in found if f"{path}/".startswith(f"{package}/")]:
                    is_used = is_used or path.endswith(".py")
                    del found[path]
            if is_used:
                hashes[package.name] = package_hash(package.name)
                sources = (path for path in package.rglob("*") if path.suffix in (".py", ".csv", ".json"))
                if any(self._is_new(signature(str(path))) for path in sources):
                    hashes[package.name] = CHANGED
        return hashes

    def _users_code(self, *suffixes: str) -> str:
        sources = [self._study.code]
        for path, events in self._events.items():
            if (
                path.endswith(suffixes)
                and events[0][0] != "write"
                and not path.startswith(f"{PACKAGE_FOLDER}/")
            ):
                with suppress(OSError):
                    sources.append(Path(path).read_text(errors="replace"))
        return "\n".join(sources)

    def _add_unseen_listings(self, code: str, written: set[str]) -> None:
        """What a C library or another program listed, or could have where the watch does not reach."""
        # Every process lists the working folder, in search of modules.
        watched = self.watch.listed - self._notes["list in a search"].keys() - {os.getcwd()}
        self._add_listings([*watched, *places.globbed_folders(code, "\n".join(self._notes["shell"]))])
        broad = {parent for start in (*self._scope, f"{_data_folder()}/") for parent in _parents(start)}
        met = {*self._events, *self._listed_paths(but={"/", *broad})}
        entered = {parent for path in (*met, *self._notes["list"]) for parent in _parents(path)}
        # A folder that Python met and did not enter was probably handed to a library.
        folders = (met - entered) | places.paths_in_text(code)
        for root in folders - {"/", *broad, *written, *self.watch.folders.values()}:
            if os.path.isdir(root) and self._is_worth_watching(root) and not self._is_in_own_folder(root):
                self._add_listings(filter(os.path.isdir, places.tree(root)))

    def _add_listings(self, folders: Iterable[str]) -> None:
        for folder in set(folders) - self._notes["list"].keys():
            if counts(folder, self._scope) and not f"{folder}/".startswith(self._never_inputs):
                old = (n for n in states.names_in(folder) if not self._is_new(signature(f"{folder}/{n}")))
                self._notes["list"][folder] = "/".join(self.watch.names_at_start.get(folder, old))

    def _listed_paths(self, but: set[str]) -> Iterator[str]:
        for folder, names in self._notes["list"].items():
            if folder not in but:
                yield from (f"{folder}/{name}" for name in names.split("/") if name and name[0] != ".")

    def _add_unseen_reads(self, manifest: Manifest, code: str, commands: str, written: set[str]) -> None:
        """What a C library or another program read, or could have read where the watch does not reach."""
        for path in self.watch.read - self.watch.written_first:
            if "read" not in dict(self._events.get(path, ())):
                found = signature(path)
                self._events[path].insert(
                    0, ("watched", _LOST if found == ABSENT or self._is_new(found) else found)
                )
        output_folders = {parent for path in written for parent in _parents(path)}
        output_groups = set(map(_group, written))  # where the sweep's other runs leave theirs
        listed = (path for path in self._listed_paths(but={os.getcwd()}) if _group(path) not in output_groups)
        watched = set(self.watch.folders.values())
        named = {
            path for path in {*listed, *places.paths_in_text(code)} if os.path.dirname(path) not in watched
        }
        named |= places.paths_in_text(commands)
        logs = {path + end for path in named if (end := _LOG_SUFFIXES.get(os.path.splitext(path)[1]))}
        looked_for = logs | places.missing_files_in("\n".join(self._notes["shell"]))
        for path in named | looked_for:
            is_wanted = counts(path, self._scope) or path.startswith(os.path.expanduser("~/."))
            found = signature(path)
            is_input = path in looked_for or (_is_file(found) and not self._is_new(found))
            if is_wanted and is_input and not path.startswith(self._never_inputs):
                self._events.setdefault(path, [("look", found)])
        for name in manifest["data"]:  # what our readers opened counts wherever it lies
            if name.startswith("file:") and _is_file(found := signature(path := absolute(name[5:]))):
                self._events.setdefault(path, [("read", found)])
        for root, tree in self._named.items():
            names = defaultdict(list)
            for path in tree:
                names[os.path.dirname(path)].append(os.path.basename(path))
            for path, found in tree.items():
                if f"{path}/".startswith(self._bookkeeping):
                    continue
                if root not in output_folders:
                    self._events.setdefault(path, [("look", found)])
                if path in names or (found == FOLDER and not os.path.islink(path)):
                    self._notes["list"].setdefault(path, "/".join(names.get(path, ())))

    def _inputs_and_outputs(self, manifest: Manifest) -> tuple[dict[str, str], dict[str, str]]:
        """Each input's signature when the run first met it, and each output's that the run read back.

        A file that changed after the run began, and before it was read, is taken as an output: a C library
        writes unseen. A sweep notices a later edit to it all the same.
        """
        data_folder = _data_folder()
        datasets = (dataset for name, dataset in catalogue().items() if name in manifest["data"])
        catalogued = {f"{data_folder}/{file.path}" for dataset in datasets for file in dataset.files}
        folders = (os.getcwd(), os.path.expanduser("~"), data_folder, self._out, *self._notes["list"])
        implied_folders = {"/", *folders}.union(*map(_parents, [*self._events, *folders]))
        inputs, outputs = {}, {}
        for path, events in self._events.items():
            kinds = [kind for kind, _ in events]
            before = events[: kinds.index("write")] if "write" in kinds else events
            if not before or path in catalogued or (before[0][1] == FOLDER and path in implied_folders):
                continue
            first, read = before[0][1], next((found for kind, found in before if kind != "look"), None)
            was_read = "read" in kinds or path in self.watch.read
            is_written = path in self.watch.written_first and (was_read or first != ABSENT)
            is_own = self._is_in_own_folder(path)
            if read and not is_own and (path.endswith(".py") or not self._is_new(read)):
                inputs[path] = read
            elif not (read or is_own or is_written or "write" in kinds or self._is_new(first)):
                inputs[path] = first
            elif (was_read or self._is_new(first)) and _is_file(left := signature(path)):
                outputs[path] = left
        return inputs, outputs

    def _take_groups(self, files: dict[str, str], written: set[str]) -> dict[str, str]:
        members, groups, with_outputs = defaultdict(list), {}, set(map(_group, written))
        for path, found in files.items():
            if _is_file(found) and found == signature(path):
                members[_group(path)].append(path)
        for group, paths in members.items():
            if len(paths) > _MOST_FILES_BY_NAME and group not in with_outputs:
                groups[group] = states.group_state(group)
                for path in paths:
                    del files[path]
        return groups

    def _hashed(self, signatures: dict[str, str]) -> dict[str, str]:
        """The states that the files had with these signatures."""
        sizes = {path: int(found.split()[0]) if _is_file(found) else 0 for path, found in signatures.items()}
        hashes, hashed_bytes = {}, 0
        for path in sorted(sizes, key=sizes.__getitem__):
            found, hashed_bytes = signatures[path], hashed_bytes + sizes[path]
            is_as_met = found == signature(path)
            hashes[path] = states.file_state(path, hashed_bytes > _MOST_HASHED_BYTES) if is_as_met else found
            if _is_file(found) and found != signature(path):  # also if it changed while it was hashed
                hashes[path] = self._notes["hash"].get(f"{found} {path}", CHANGED)
        return hashes

    def _modules(self, folders: list[str]) -> dict[str, str]:
        modules = {}
        for name in sorted(self._notes["import"].keys() - {"workbench"}):
            files = states.module_files(name, folders)
            unread = (path for path in files if "read" not in dict(self._events.get(path, ())))
            came_late = any(self._is_new(signature(path)) for path in unread)
            modules[name] = CHANGED if came_late else states.module_state(files)
        return modules
