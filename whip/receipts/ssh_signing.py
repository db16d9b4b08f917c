"""Signs and verifies messages with `ssh-keygen -Y`, as git does."""

import base64
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from whip.errors import Refused, WhipError

NAMESPACE = "whip"
"""The signature namespace. A signature from another namespace, such as git's, is rejected."""
_PUBLIC_KEY = r"\s(AAAA(?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)(?=\s|$)"


def sign_message(message: bytes, key: Path) -> bytes:
    """Sign `message` with `key`: a private key, or a public key held by ssh-agent. May prompt for a passphrase."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "receipt")
        file.write_bytes(message)
        process = _run_keygen("-Y", "sign", "-q", "-n", NAMESPACE, "-f", key, file, stdin=None)
        if process.returncode:
            raise WhipError(f"cannot sign with {key}: {_format_stderr(process)}")
        return file.with_suffix(".sig").read_bytes()


def get_signer_name(key: Path, approvers: Path | None) -> str:
    """Return the principal that `approvers` lists for `key`, or else the key's comment. Needs no passphrase."""
    process = _run_keygen("-l", "-E", "sha256", "-f", key)
    match = re.match(r"\d+ (SHA256:\S+) (.*) \(\S+\)$", process.stdout.decode(errors="replace"), re.MULTILINE)
    if process.returncode or not match:
        raise WhipError(f"{key} is not an SSH key: {_format_stderr(process)}", "`ssh-keygen -t ed25519` makes one")
    fingerprint, comment = match.groups()
    for line in _read_approvers(approvers).splitlines() if approvers else ():
        if not line.lstrip().startswith("#") and fingerprint in map(
            _compute_fingerprint, re.findall(_PUBLIC_KEY, line)
        ):
            return line.split()[0].strip('"').partition(",")[0]
    return fingerprint if comment in ("", "no comment") else comment


def verify_signature(message: bytes, signature: bytes, approvers: Path) -> str:
    """Return the principal in `approvers` who signed `message`. Raise `Refused` if there is none."""
    with tempfile.TemporaryDirectory() as directory:
        signature_file, approvers_file = Path(directory, "signature"), Path(directory, "approvers")
        signature_file.write_bytes(signature)
        approvers_file.write_text(
            _read_approvers(approvers), encoding="utf-8"
        )  # ssh-keygen reads a BOM as part of a name.
        principals = _run_keygen("-Y", "find-principals", "-s", signature_file, "-f", approvers_file)
        refusal = ""
        for name in principals.stdout.decode(errors="replace").splitlines() if not principals.returncode else ():
            process = _run_keygen(
                "-Y", "verify", "-n", NAMESPACE, "-s", signature_file, "-f", approvers_file, "-I", name, stdin=message
            )
            if not process.returncode:
                return name
            refusal = _format_stderr(process).replace(str(approvers_file), str(approvers))
        if _run_keygen("-Y", "check-novalidate", "-n", NAMESPACE, "-s", signature_file, stdin=message).returncode:
            raise Refused("its signature does not match it, so one of the two was edited")
        if expiry := re.search(r"key has expired: .*valid-before (\S+)", _format_stderr(principals)):
            raise Refused(f"its signer's key in {approvers} expired at {expiry[1]}")
        if start := re.search(r"key is not yet valid: .*valid-after (\S+)", _format_stderr(principals)):
            raise Refused(f"its signer's key in {approvers} is not valid until {start[1]}")
        raise Refused(
            f"its signer is not listed in {approvers}" if not refusal else f"its signer may not sign: {refusal}"
        )


def may_expire(approvers: Path) -> bool:
    """Return whether `approvers` has entries whose validity depends on the current time."""
    return bool(re.search(r"(?i)valid-(after|before)|cert-authority", _read_approvers(approvers)))


def _read_approvers(approvers: Path) -> str:
    try:
        return approvers.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refused(f"cannot read the approvers' file {approvers}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refused(f"the approvers' file {approvers} is not UTF-8 text") from None


def _compute_fingerprint(public_key: str) -> str:
    return "SHA256:" + base64.b64encode(hashlib.sha256(base64.b64decode(public_key)).digest()).decode().rstrip("=")


def _run_keygen(*args: str | Path, stdin: bytes | None = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["ssh-keygen", *args], input=stdin, capture_output=True, check=False)
    except OSError as error:
        raise WhipError(f"cannot run ssh-keygen: {error.strerror}", "install OpenSSH 8.2 or later") from None


def _format_stderr(process: subprocess.CompletedProcess[bytes]) -> str:
    return " ".join(process.stderr.decode(errors="replace").replace("@@", "").split()) or "ssh-keygen gave no reason"
