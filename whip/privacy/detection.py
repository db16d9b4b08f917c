"""Finds email addresses, phone numbers, payment cards, IBANs and key-shaped text in a string."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from whip.config.redaction import KEY_PATTERN

type Kind = Literal["email address", "phone number", "payment card", "IBAN", "personal data", "key"]

EMAIL_PATTERN = re.compile(
    r"(?<![\w.%+-])\w[\w.%+'-]{0,63}(?:@|%40)(?:[^\W_][\w-]{0,62}\.){1,8}[A-Za-z]{2,24}(?![A-Za-z0-9])"
)
_FILE_EXTENSION = re.compile(r"\.(?:png|jpe?g|gif|svg|webp|js|css|json|txt|pdf|csv|html)$", re.IGNORECASE)
_IBAN = re.compile(r"(?<![A-Za-z0-9])(?=([A-Za-z]{2}[0-9]{2}(?:[ -]?[A-Za-z0-9]){11,30}))")
_NUMBER = re.compile(r"[+(]{0,2}[0-9](?:[\s().\u2010-\u2013-]{0,3}[0-9]){6,}")
_CARD = re.compile(
    r"(?<![A-Za-z0-9])(?<![0-9]\.)(?=(?:4|5[0-8]|2[2-7]|3[04-9]|6))"
    r"(?=([0-9]{13,19}|[0-9]{4}(?:[\s.-][0-9]{4}){3}|[0-9]{4}[\s-][0-9]{6}[\s-][0-9]{4,5})(?![A-Za-z0-9]))"
)
_NANP_FORMAT = re.compile(r"(?:1[ .-]?)?(?:\([2-9][0-9]{2}\)[ -]?|[2-9][0-9]{2}[ .-])[0-9]{3}[ .-][0-9]{4}")
_DATE = re.compile(r"[0-9]{4}([.-])[0-9]{1,2}\1[0-9]{1,2}\b|[0-9]{1,2}([.-])[0-9]{1,2}\2(?:19|20)[0-9]{2}\b")
_PHONE_LABEL = re.compile(
    r"(?:phone|\b(?:mobile|cell|tel|fax|sms|msisdn|whatsapp|call|text me|reach me|ring me))"
    r"(?:\W+(?:me|us|him|her|them|back|at|on|is|to|number|no))*\W*$"
)
_REFERENCE_LABEL = re.compile(
    r"\b(?:order|invoice|ref|reference|tracking|ticket|sku|serial|transaction|booking|imei|isbn)"
    r"(?:\W+(?:is|was|number|no|id|code))*\W*$"
)
_LABEL_LENGTH = 40
# Regions whose national numbers start with 0. Numbers of other regions are found by their `+` or by their label.
_TRUNK_PREFIX_REGIONS = ("GB", "DE", "FR", "AU", "NL", "IN", "JP")
_PHONE_IDENTITY_DIGITS = 9
_KEY = re.compile(KEY_PATTERN)
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:(?!\[redacted\]@|\*+@)([^\s/@]+)@")
_KEY_FIELD = re.compile(r"(?:(?:api|access|secret|private)_?key|(?:api|access|auth)_?token|secret|password)$", re.I)
_TOKEN = re.compile(r"(?=.*[0-9])\S{16,512}")
_HAS_DIGITS = re.compile(r"[0-9]{2}")


class Finding(Struct, frozen=True):
    kind: Kind
    identity: str
    """The value in a form that is the same for all of its spellings: without separators, in lower case."""


def detect_keys(text: str, field: str = "") -> list[Finding]:
    """Return the parts of `text` that have the format of a well-known credential, or are the password of a URL.

    If `field` has a name such as `api_key`, a long token is a credential whatever its format.
    """
    keys = _KEY.findall(text) + (_URL_PASSWORD.findall(text) if "://" in text else [])
    if not keys and _KEY_FIELD.search(field) and _TOKEN.fullmatch(text):
        keys = [text]
    return [Finding("key", key) for key in keys]


def detect_personal_data(text: str, field: str = "") -> list[Finding]:
    """Return the personal data in `text`. `field`, the name of the field that holds `text`, labels a bare number."""
    findings = []
    if "@" in text or "%40" in text:
        unquoted = _URL_PASSWORD.sub(" ", text)
        emails = filter(None, map(normalize_email, EMAIL_PATTERN.findall(unquoted)))
        findings += [Finding("email address", email) for email in emails]
    if _HAS_DIGITS.search(text):
        text = f"{re.sub(r'_|(?<=[a-z])(?=[A-Z])', ' ', field)}: {text}"
        for detect in (_iter_ibans, _iter_cards, _iter_phone_numbers):
            characters: list[str] = []
            for finding, start, end in detect(text):
                findings.append(finding)
                characters = characters or list(text)
                characters[start:end] = "_" * (end - start)  # The digits of an IBAN are not also a card.
            text = "".join(characters) or text
    return findings


def normalize_email(address: str) -> str:
    """Return `address` in lower case without a file extension, or "" if it is a file name such as `logo@2x.png`."""
    address = _FILE_EXTENSION.sub("", address).lower().replace("%40", "@")
    return address if "." in address.partition("@")[2] else ""


def extract_digits(text: str) -> str:
    return re.sub(r"[^0-9]", "", text)


def _has_label(label: re.Pattern[str], text: str, index: int) -> bool:
    return label.search(text[max(index - _LABEL_LENGTH, 0) : index].lower()) is not None


def _iter_ibans(text: str) -> Iterator[tuple[Finding, int, int]]:
    for match in _IBAN.finditer(text):
        from stdnum import iban

        start = match.start()
        for word in re.finditer(r"[A-Za-z0-9]+", match[1]):
            if iban.is_valid(candidate := match[1][: word.end()], check_country=False):
                yield Finding("IBAN", iban.compact(candidate).lower()), start, start + word.end()
                break


def _iter_cards(text: str) -> Iterator[tuple[Finding, int, int]]:
    for match in _CARD.finditer(text):
        from stdnum import luhn

        start, digits = match.start(), extract_digits(match[1])
        if luhn.is_valid(digits) and not _has_label(_REFERENCE_LABEL, text, start):
            yield Finding("payment card", digits), start, match.end(1)


def _iter_phone_numbers(text: str) -> Iterator[tuple[Finding, int, int]]:
    for match in _NUMBER.finditer(text):
        start, end = match.span()
        is_labelled = _has_label(_PHONE_LABEL, text, start)
        is_in_identifier = re.search(r"[A-Za-z0-9][#-]?$", text[max(start - 2, 0) : start]) and text[start] != "+"
        if not is_labelled and (is_in_identifier or (text[start] != "+" and _has_label(_REFERENCE_LABEL, text, start))):
            continue
        numbers = _parse_phone_numbers(match[0])
        if is_labelled and not numbers and not _DATE.match(match[0]) and len(digits := extract_digits(match[0])) <= 15:
            numbers = [digits.lstrip("0")]
        for number in numbers:
            if len(number) >= 7:
                yield Finding("phone number", number[-_PHONE_IDENTITY_DIGITS:]), start, end


def _parse_phone_numbers(text: str) -> list[str]:
    """Return the national numbers of the phone numbers in `text`, a sequence of digits and separators."""
    from phonenumbers import (
        Leniency,
        PhoneNumberMatcher,
        PhoneNumberType,
        ValidationResult,
        is_possible_number_with_reason,
        number_type,
    )

    text = re.sub(r"\s", " ", re.sub("[\u2010-\u2013]", "-", text))
    numbers = [
        match.number
        for match in PhoneNumberMatcher(text, "US", Leniency.POSSIBLE)
        if ("+" in match.raw_string or _NANP_FORMAT.fullmatch(match.raw_string))
        and is_possible_number_with_reason(match.number) == ValidationResult.IS_POSSIBLE
    ]
    has_trunk_prefix = re.search(r"(?<![0-9.-])0(?!\.)", text) and not _DATE.match(text)
    for region in _TRUNK_PREFIX_REGIONS if has_trunk_prefix else ():
        numbers = numbers or [
            match.number
            for match in PhoneNumberMatcher(text, region, Leniency.VALID)
            if match.raw_string.lstrip("(").startswith("0")
            and len(extract_digits(match.raw_string)) >= 10
            and (not match.raw_string.isdigit() or number_type(match.number) == PhoneNumberType.MOBILE)
        ]
    return [str(number.national_number) for number in numbers]
