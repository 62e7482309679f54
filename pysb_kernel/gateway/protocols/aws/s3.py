"""Finds the objects that an S3 request reaches, of which its path may show only one."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import quote, unquote
from xml.etree import ElementTree

from pysb_kernel.gateway.http_messages import BadMessage, Fields
from pysb_kernel.gateway.protocols.aws.signature import Query, write_query
from pysb_kernel.policy.network_decisions import Destination

MAX_DELETED = 1000
MAX_KEY_LENGTH = 4096

#: A method and a target, which the rules must allow as if it were a request of its own.
Access = tuple[str, str]

_BUCKET_IN_HOST = re.compile(r"(.+)\.s3[.-].*")
# No bucket can be called s3, but one can be called s3-logs.
_NO_BUCKET_IN_HOST = re.compile(r"s3\..*|s3-.*\.amazonaws\.com(\.cn)?")
_SOURCE = re.compile(r"/?([\w.-]+)(/[^?]+)(\?versionId=[^&;#]*)?", re.ASCII | re.DOTALL)
_LISTING = """
prefix delimiter encoding-type fetch-owner list-type marker max-keys continuation-token start-after
versions key-marker version-id-marker uploads max-uploads upload-id-marker metadata x-id
"""
_FOR_AN_OBJECT = re.compile(
    "acl|attributes|encoding-type|legal-hold|max-parts|part-number-marker|partnumber|response-.*"
    "|restore|retention|select|select-type|tagging|torrent|uploadid|versionid|x-amz-.*|x-id"
)
# These reach objects that the request does not name, or name them where no rule looks.
_UNJUDGED_HEADER = re.compile(
    r"(?!x-amz-copy-source$)x.\w+.(copy.source|rename.source|meta.snowball.auto.extract)"
    r"|forwarded|x.(forwarded.)?host|x.copy.from"
)
# Stores serve STS and IAM at the same address as S3, and take any service's signature for them.
_ADMINISTRATION = re.compile(r"/+(minio/admin/v[0-9]|v20180820/accessgrantsinstance)")
_FORM = re.compile(rb"(?i)x-www-form-urlencoded|multipart/form-data")
_DECLARATION = re.compile(r"""(?i)\A<\?xml version=["']1\.0["']( encoding=["']utf-8["'])? ?\?>""")
_ROOT = re.compile(r"""<Delete xmlns=["']http://s3\.amazonaws\.com/doc/2006-03-01/["']>""")
_OF_AN_OBJECT = ("Key", "VersionId", "ETag", "LastModifiedTime", "Size")


class Store(NamedTuple):
    """A request does not show whether its bucket is in the host or in the path."""

    destination: Destination
    #: The hosts of the secret that signs.
    named: Collection[str]
    has_http_rules: bool

    @property
    def bucket(self) -> str | None:
        """The one that its host is known to name."""
        match = _BUCKET_IN_HOST.fullmatch(self.destination.host)
        return match[1] if match else None

    def insist_on_path_style(self, bucket: str) -> None:
        host = self.destination.host
        is_plain = self.destination.address is not None or _NO_BUCKET_IN_HOST.fullmatch(host)
        if not is_plain and f"{bucket}.{host}" not in self.named:
            raise BadMessage(
                f"what it reaches depends on whether {host} stands for one bucket. If so, have the "
                "client use path-style addresses. If it is the whole store, say so by adding "
                f"{bucket[:63]}.{host} to the secret's hosts"
            )


def deletes_many(query: Query) -> bool:
    return any(name.lower() == "delete" for name, _ in query)


def accesses(
    store: Store, method: str, path: str, query: Query, fields: Fields, body: bytes | None
) -> list[Access]:
    """Those besides the request itself. Raises BadMessage if they cannot be told."""
    names = [name.lower() for name, _ in query]
    _refuse_credentials(method, path, names, fields)
    if len(set(names)) < len(names):
        raise BadMessage("its query has a name twice")
    unjudged = [name for name in map(bytes.decode, fields) if _UNJUDGED_HEADER.fullmatch(name)]
    if unjudged := unjudged or [name for name in names if re.match("x.amz.(copy|rename)", name)]:
        raise BadMessage(f"its {unjudged[0][:64]} could reach objects that no rule has judged")
    # Else a rule for listing a prefix would allow all that can be done to its bucket.
    if "prefix" in names and (method != "GET" or not set(names) <= set(_LISTING.split())):
        raise BadMessage("it has a prefix, and is not a listing")
    for _, value in query:
        _refuse_parent(value)
    bucket = store.bucket
    found = []
    # Some stores take ?policy and its like for the bucket's, whatever key is in the path.
    top = "/" if bucket else "/" + path.lstrip("/").partition("/")[0]
    others = {name for name in names if not _FOR_AN_OBJECT.fullmatch(name)}
    if others - {"uploads" if method == "POST" else None} and path.rstrip("/") != top.rstrip("/"):
        found.append((method, f"{top}?{write_query(query)}"))
    if (source := fields.get(b"x-amz-copy-source")) is not None:
        found.append(("GET", _source_target(store, source.decode("latin-1"))))
    if "delete" in names:
        # Some stores delete from the bucket's root, whatever else the path says.
        root = path.removesuffix("/")
        if method != "POST" or {*names} - {"delete", "x-id"} or root.count("/") > (not bucket):
            raise BadMessage("it has ?delete, and is not a POST to a bucket")
        if b"content-encoding" in fields:
            raise BadMessage("its list of objects to delete is compressed or in chunks")
        found += [("DELETE", f"{root}/{quote(key)}") for key in _keys_to_delete(body or b"")]
    if store.has_http_rules and top != "/" and others - set(_LISTING.split()):
        store.insist_on_path_style(top[1:])  # Else what passes for a bucket may be a mere prefix.
    return found


def _refuse_credentials(method: str, path: str, names: list[str], fields: Fields) -> None:
    is_form = _FORM.search(fields.get(b"content-type", b""))
    is_call = method == "POST" and (is_form or not (path.strip("/") or "delete" in names))
    if is_call or {"action", "session"} & {*names} or _ADMINISTRATION.match(unquote(path)):
        raise BadMessage("it is a form, or a call of a kind that can return real credentials")


def _refuse_parent(value: str) -> None:
    """A store on a file system may make a path of a prefix, a version or an upload's number."""
    if ".." in re.split(r"[/\\=]", unquote(value)):
        raise BadMessage("it has a .. segment, which stores read in different ways")


def _source_target(store: Store, source: str) -> str:
    """The target by which this host would serve the source of a copy."""
    if not (match := _SOURCE.fullmatch(source)) or re.search(r"(?i)[^!-~]|#|%3Fversion", source):
        raise BadMessage("its x-amz-copy-source is not one BUCKET/KEY")
    if (bucket := store.bucket) is None:
        store.insist_on_path_style(match[1])
    elif bucket != match[1]:
        raise BadMessage(
            f"it copies from the bucket {match[1][:63]}, which has another host. "
            "Have the client use path-style addresses"
        )
    _refuse_parent(match[3] or "")
    return ("" if bucket else f"/{match[1]}") + match[2] + (match[3] or "")


def _keys_to_delete(body: bytes) -> list[str]:
    """Only the plainest XML passes, which every parser reads alike."""
    unclear = BadMessage("its list of objects to delete is not plain XML of the usual form")
    try:
        text = _ROOT.sub("<Delete>", _DECLARATION.sub("", body.decode()), count=1)
        # An object has at most twelve tags, and a tree takes many times the size of its text.
        # It has no attribute: a namespace would be copied into each tag.
        if re.search("<[!?]|<[^<>=]*+=|\0", text) or text.count("<") > 13 * MAX_DELETED:
            raise unclear
        root = ElementTree.fromstring(text)
    except (UnicodeError, ElementTree.ParseError):
        raise unclear from None
    objects = [each for each in root if each.tag != "Quiet" or len(each)]
    if len(objects) > MAX_DELETED:
        raise BadMessage(f"it deletes more than {MAX_DELETED:,} objects")
    for each in objects:
        tags = [part.tag for part in each]
        is_usual = tags.count("Key") == 1 and set(tags) <= set(_OF_AN_OBJECT)
        if (root.tag, each.tag) != ("Delete", "Object") or not is_usual or any(map(len, each)):
            raise unclear
        if any(len(part.text or "") > MAX_KEY_LENGTH for part in each):
            raise BadMessage(f"it names an object by more than {MAX_KEY_LENGTH:,} characters")
        _refuse_parent(each.findtext("VersionId", ""))
    return [each.findtext("Key", "") for each in objects]
