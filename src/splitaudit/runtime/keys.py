"""A private certificate authority, one key directory for each side, and the TLS settings that use them."""

import ipaddress
import re
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from splitaudit.common.errors import InputError, get_first_line
from splitaudit.common.files import create_private_directory, write_file
from splitaudit.common.ownership import path_exists

Side = Literal["client", "server"]

VALIDITY = timedelta(days=825)
_AUTHORITY_NAME = "splitaudit private authority"
_PURPOSES = {"client": ExtendedKeyUsageOID.CLIENT_AUTH, "server": ExtendedKeyUsageOID.SERVER_AUTH}


def write_keys(directory: Path, hosts: list[str]) -> None:
    """Write `directory/client` and `directory/server`, with a server certificate that is valid for `hosts`.

    The authority's key is never stored, so nothing can sign a third certificate.

    Raises:
        InputError: `directory` already holds keys, or a host name is invalid.
    """
    if path_exists(directory) and not directory.is_dir():
        raise InputError(f"{directory} is a file. Give a directory for the keys.")
    for side in _PURPOSES:
        if path_exists(directory / side):
            raise InputError(f"{directory} already holds keys or other files, in {side}. Choose another directory.")
    names = x509.SubjectAlternativeName([name for host in hosts for name in _build_subject_names(host)])
    signer = ec.generate_private_key(ec.SECP256R1())
    authority = _sign_certificate(_AUTHORITY_NAME, signer, signer, [])
    for side, purpose in _PURPOSES.items():
        key = ec.generate_private_key(ec.SECP256R1())
        extensions: list[x509.ExtensionType] = [x509.ExtendedKeyUsage([purpose])]
        extensions += [names] if side == "server" else []
        side_directory = create_private_directory(directory / side)
        write_file(side_directory / "ca.pem", authority)
        write_file(side_directory / f"{side}.pem", _sign_certificate(f"splitaudit {side}", key, signer, extensions))
        secret = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        write_file(side_directory / f"{side}.key", secret)


def create_tls_context(directory: Path, side: Side) -> ssl.SSLContext:
    """TLS 1.3 only, trusting this authority alone, with both sides authenticated."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if side == "server" else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    if side == "server":
        context.num_tickets = 0
    try:
        context.load_verify_locations(directory / "ca.pem")
        context.load_cert_chain(directory / f"{side}.pem", directory / f"{side}.key")
    except OSError as error:
        raise InputError(
            f"{directory} does not hold the {side}'s keys ({get_first_line(error)}). "
            f"Run `splitaudit keys DIR`, and give --keys DIR/{side}."
        ) from error
    return context


def _build_subject_names(host: str) -> list[x509.GeneralName]:
    if host == "localhost":
        return [x509.DNSName(host), *_build_subject_names("127.0.0.1"), *_build_subject_names("::1")]
    try:
        return [x509.IPAddress(ipaddress.ip_address(host))]
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,253}", host):
            raise InputError(f"{host!r} is not a host name or an address. Give it without a port.") from None
        return [x509.DNSName(host)]


def _sign_certificate(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    extensions: list[x509.ExtensionType],
) -> bytes:
    is_authority, now = key is signer, datetime.now(UTC)
    usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, False, False, False)
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _AUTHORITY_NAME)]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # Allows for one day of clock skew.
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + VALIDITY)
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    for extension in (*identifiers, *extensions):
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
