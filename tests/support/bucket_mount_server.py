"""A FUSE filesystem with the limits of a mounted bucket: `python bucket_mount_server.py KIND BUCKET MOUNT`.

The bucket is a directory, and several mounts may share it. The limits follow the products' documentation.
"""

import errno
import os
import stat
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Kind:
    """What a kind of mount can do.

    Attributes:
        uploads_once: A file reaches the bucket at its first fsync or close, and can be neither read nor deleted before,
            nor written after. A directory is in the bucket only for as long as it holds a file.
    """

    renames_files: bool = True
    renames_directories: bool = True
    renames_across_directories: bool = True
    hard_links: bool = False
    symlinks: bool = False
    random_writes: bool = False
    syncs: bool = True
    syncs_directories: bool = True
    deletes: bool = True
    overwrites: bool = True
    uploads_once: bool = False


_S3 = {"renames_files": False, "renames_directories": False, "uploads_once": True}
KINDS = {
    "mountpoint-s3": Kind(**_S3),
    "mountpoint-s3 without overwrite": Kind(**_S3, overwrites=False),
    "mountpoint-s3 without delete": Kind(**_S3, deletes=False),
    "mountpoint-s3 without either": Kind(**_S3, deletes=False, overwrites=False),
    "gcsfuse": Kind(renames_directories=False, symlinks=True, random_writes=True),
    "volumes": Kind(),
    "no fsync": Kind(hard_links=True, symlinks=True, random_writes=True, syncs=False),
    "no fsync of directories": Kind(hard_links=True, symlinks=True, random_writes=True, syncs_directories=False),
    "no rename across directories": Kind(hard_links=True, random_writes=True, renames_across_directories=False),
    "posix": Kind(hard_links=True, symlinks=True, random_writes=True),
}
_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_atime", "st_mtime", "st_ctime")


def _need(is_allowed, code=errno.EPERM):
    if not is_allowed:
        raise OSError(code, os.strerror(code))


class BucketMount:
    """The operations, as fusepy calls them. One thread serves them all."""

    def __init__(self, kind, bucket):
        self.kind, self.bucket = kind, bucket
        self.uploads = {}  # For each path that is on its way to the bucket, the handle and the file that holds it.
        self.ends = {}  # For each handle that may write, the offset of its next write.
        self.local_directories = set()

    def __call__(self, operation, *arguments):
        return getattr(self, operation)(*arguments)

    def _object(self, path):
        return self.bucket / path.lstrip("/")

    def _local_names_in(self, path):
        local = (*self.uploads, *self.local_directories)
        return {os.path.basename(other) for other in local if os.path.dirname(other) == path}

    def getattr(self, path, handle=None):
        if path in self.uploads or path is None:
            status = os.fstat(handle if path is None else self.uploads[path][0])
        elif path in self.local_directories or self._local_names_in(path):
            status = self.bucket.stat()
        else:
            status = self._object(path).lstat()
        return {field: getattr(status, field) for field in _FIELDS}

    def readdir(self, path, handle):
        names = self._local_names_in(path)
        with suppress(FileNotFoundError):
            names.update(os.listdir(self._object(path)))
        return [".", "..", *names]

    def mkdir(self, path, mode):
        if self.kind.uploads_once:
            self.local_directories.add(path)
        else:
            self._object(path).mkdir()

    def rmdir(self, path):
        if self.kind.uploads_once:
            _need(path in self.local_directories)
            _need(not self._local_names_in(path), errno.ENOTEMPTY)
            self.local_directories.remove(path)
        else:
            self._object(path).rmdir()

    def unlink(self, path):
        _need(self.kind.deletes and path not in self.uploads)
        self._object(path).unlink()
        if self.kind.uploads_once:
            with suppress(OSError):
                for parent in Path(path).parents[:-1]:
                    self._object(str(parent)).rmdir()

    def rename(self, old, new):
        _need(self.kind.renames_files, errno.ENOSYS)
        _need(self.kind.renames_directories or not stat.S_ISDIR(self._object(old).lstat().st_mode), errno.EMFILE)
        _need(self.kind.renames_across_directories or os.path.dirname(old) == os.path.dirname(new), errno.EXDEV)
        os.rename(self._object(old), self._object(new))

    def link(self, path, target):
        _need(self.kind.hard_links)
        os.link(self._object(target), self._object(path))

    def symlink(self, path, target):
        _need(self.kind.symlinks)
        os.symlink(target, self._object(path))

    def readlink(self, path):
        return os.readlink(self._object(path))

    def create(self, path, mode):
        if self.kind.uploads_once:
            handle, _ = self.uploads[path] = tempfile.mkstemp(dir=self.bucket.parent)
        else:
            handle = os.open(self._object(path), os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode)
        self.ends[handle] = 0
        return handle

    def open(self, path, flags):
        _need(path not in self.uploads)
        if flags & os.O_TRUNC:
            _need(self.kind.overwrites)
            return self.create(path, 0o644)
        if flags & os.O_ACCMODE == os.O_RDONLY:
            return os.open(self._object(path), os.O_RDONLY)
        _need(self.kind.random_writes)
        self.ends[handle := os.open(self._object(path), os.O_RDWR)] = 0
        return handle

    def read(self, path, size, offset, handle):
        _need(path is not None, errno.ESTALE)  # A bucket keeps no deleted object for its readers.
        return os.pread(handle, size, offset)

    def write(self, path, data, offset, handle):
        _need(handle in self.ends)
        _need(self.kind.random_writes or offset == self.ends[handle], errno.EINVAL)
        self.ends[handle] = offset + len(data)
        return os.pwrite(handle, data, offset)

    def truncate(self, path, size, handle=None):
        _need(self.kind.random_writes)
        os.truncate(self._object(path), size)

    def utimens(self, path, times):
        _need(not self.kind.uploads_once)

    def chmod(self, path, mode):
        _need(not self.kind.uploads_once)

    def fsync(self, path, data_only, handle):
        _need(self.kind.syncs, errno.EINVAL)
        self._upload(path, handle)

    def fsyncdir(self, path, data_only, handle):
        _need(self.kind.syncs_directories, errno.EBADF)

    def flush(self, path, handle):
        self._upload(path, handle)

    def release(self, path, handle):
        self._upload(path, handle)
        self.ends.pop(handle, None)
        os.close(handle)

    def _upload(self, path, handle):
        if self.uploads.get(path, [None])[0] == handle:
            self._object(path).parent.mkdir(parents=True, exist_ok=True)
            os.rename(self.uploads.pop(path)[1], self._object(path))
            self.local_directories -= set(map(str, Path(path).parents))
            del self.ends[handle]


if __name__ == "__main__":
    from fuse import FUSE

    _, kind, bucket, mount = sys.argv
    uncached = {"attr_timeout": 0, "entry_timeout": 0, "negative_timeout": 0}
    options = {"foreground": True, "nothreads": True, "big_writes": True, "atomic_o_trunc": True, "hard_remove": True}
    FUSE(BucketMount(KINDS[kind], Path(bucket)), mount, **options, **uncached)
