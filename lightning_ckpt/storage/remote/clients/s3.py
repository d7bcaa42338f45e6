"""S3, and the stores that speak its protocol, through s3fs."""

import io
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from typing_extensions import override

from lightning_ckpt.errors import StoreError
from lightning_ckpt.storage.remote.clients import base
from lightning_ckpt.storage.remote.clients.base import Attempt, Client, Info, Parts, Snapshot, Views
from lightning_ckpt.storage.remote.retries import is_refusal


class S3Client(Client):
    """Makes S3's own calls through s3fs, which adds the options that the user has configured, such as encryption."""

    _options: ClassVar[dict[str, Any]] = {"use_listings_cache": False}

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        # The libraries' retries are turned off. s3fs would resend a part whose body has been half consumed, and
        # botocore's retries draw from `random`.
        fs.retries = 1
        fs.config_kwargs = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 256} | fs.config_kwargs

    def call(self, method: str, key: str, **options: Any) -> Any:
        """Makes one call of S3's API for an object."""
        bucket, name, _ = self.fs.split_path(key)
        return self.run(self.fs._call_s3(method, self.fs.req_kw, Bucket=bucket, Key=name, **options))

    @override
    def tree(self, key: str) -> dict[str, int]:
        return base.sizes_under(key, self.fs.find(key, detail=True))

    @override
    def read(self, key: str) -> bytes:
        data: bytes = self.run(self._get(key))
        return data

    @override
    def open(self, key: str, info: Info) -> Snapshot:
        if not info.get("ETag"):
            return super().open(key, info)
        get = partial(self._get, key, IfMatch=info["ETag"])
        return Snapshot(info["size"], lambda start, end: self.run(get(Range=f"bytes={start}-{end - 1}")))

    async def _get(self, key: str, **options: str) -> Any:
        bucket, name, version_id = self.fs.split_path(key)
        if version_id:
            options["VersionId"] = version_id
        answer = await self.fs._call_s3("get_object", self.fs.req_kw, Bucket=bucket, Key=name, **options)
        try:
            if "IfMatch" in options and "ETag" in answer:  # Not every server heeds the condition.
                base.require_version(answer["ETag"].strip('"'), options["IfMatch"].strip('"'))
            return await answer["Body"].read()
        finally:
            answer["Body"].close()

    @override
    def parts(self, key: str, scratch: str, attempt: Attempt) -> Parts:
        return _MultipartUpload(self, key, attempt)

    @override
    def make_directory(self, key: str) -> None:
        pass

    @override
    def delete_directory(self, key: str) -> None:
        """Deletes an empty directory, on the servers that keep real directories and list empty ones.

        Such servers also take "a/" to mean a file named "a", so nothing is deleted if that file exists.
        """
        try:
            self.call("head_object", key)
        except FileNotFoundError:
            self.call("delete_object", f"{key}/")

    @override
    def abort_uploads(self, key: str, before: float) -> None:
        bucket, name, _ = self.fs.split_path(key)
        listing = self.run(self.fs._call_s3("list_multipart_uploads", self.fs.req_kw, Bucket=bucket, Prefix=name))
        for upload in listing.get("Uploads", ()):
            is_old = "Initiated" in upload and upload["Initiated"].timestamp() < before
            if is_old and f"{upload['Key']}/".startswith(f"{name}/"):
                self.call("abort_multipart_upload", f"{bucket}/{upload['Key']}", UploadId=upload["UploadId"])


class _MultipartUpload(Parts):
    """S3's multipart upload."""

    def __init__(self, client: S3Client, key: str, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._client, self._key = client, key
        self._id: str | None = None
        self._receipts: dict[int, dict[str, Any]] = {}

    @override
    def put(self, views: Views) -> None:
        self._call("put_object", views)

    @override
    def begin(self) -> None:
        metadata = {**self._client.fs.s3_additional_kwargs.get("Metadata", {}), "upload": self.token}
        self._id = self._call("create_multipart_upload", Metadata=metadata)["UploadId"]

    @override
    def send(self, number: int, offset: int, views: Views) -> None:
        answer = self._call("upload_part", views, UploadId=self._id, PartNumber=number)
        # If the user has asked for a kind of checksum, S3 wants each part's again when they are joined.
        checksum = "Checksum" + self._client.fs.s3_additional_kwargs.get("ChecksumAlgorithm", "")
        self._receipts[number] = {"PartNumber": number, **{n: answer[n] for n in ("ETag", checksum) if n in answer}}

    @override
    def join(self, sizes: list[int]) -> None:
        self._attempt(partial(self._check_parts, sizes))
        receipts = [self._receipts[number] for number in range(1, len(sizes) + 1)]
        try:
            self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": receipts})
        except (FileNotFoundError, StoreError):
            if not self._has_appeared():  # An attempt whose answer was lost may have completed it.
                raise
        self._id = None

    def _check_parts(self, sizes: list[int]) -> None:
        stored: dict[int, int] = {}
        try:
            while True:
                marker = max(stored, default=0)
                page = self._client.call("list_parts", self._key, UploadId=self._id, PartNumberMarker=marker)
                stored.update({part["PartNumber"]: part["Size"] for part in page.get("Parts", ())})
                if not page.get("IsTruncated") or max(stored, default=0) == marker:
                    break
        except Exception as error:
            # Listing parts needs a separate permission. Without it, S3 still checks each part against its ETag.
            if is_refusal(error):
                return
            raise
        base.require_parts([stored.get(number) for number in range(1, len(sizes) + 1)], sizes)

    def _has_appeared(self) -> bool:
        with suppress(FileNotFoundError, StoreError):
            return self.token in self._call("head_object")["Metadata"].values()
        return False

    @override
    def discard(self) -> None:
        if self._id is not None:
            with suppress(FileNotFoundError):
                self._call("abort_multipart_upload", UploadId=self._id)
            self._id = None

    def _call(self, method: str, views: Views | None = None, **options: Any) -> Any:
        def request() -> Any:
            body = {} if views is None else {"Body": _Body(views), "ContentLength": base.size_of(views)}
            return self._client.call(method, self._key, **options, **body)

        return self._attempt(request)


class _Body(io.RawIOBase):
    """Presents several views as one file, which is what the S3 client reads a request's body from."""

    def __init__(self, views: Views) -> None:
        self._views, self._size = views, base.size_of(views)
        self._position = 0
        self.seek(0)

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = skip = offset + (self._position if whence == io.SEEK_CUR else self._size * (whence // 2))
        self._rest = deque(self._views)
        while self._rest and skip >= len(self._rest[0]):
            skip -= len(self._rest.popleft())
        if self._rest:
            self._rest[0] = self._rest[0][skip:]
        return self._position

    @override
    def read(self, size: int | None = -1) -> bytes:
        pieces, wanted = [], self._size if size is None or size < 0 else size
        while self._rest and wanted:
            view = self._rest.popleft()
            if len(view) > wanted:
                self._rest.appendleft(view[wanted:])
            pieces.append(piece := view[:wanted])
            wanted, self._position = wanted - len(piece), self._position + len(piece)
        return b"".join(pieces)

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True
