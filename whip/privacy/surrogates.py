"""Derives a surrogate of the same shape for each personal value, and replaces every spelling of that value.

A surrogate is a keyed hash of the value. It is the same in every pin, and without the key it cannot be reversed, even
by trying every phone number.
"""

import hmac
import re
from collections.abc import Iterable
from datetime import date, timedelta
from hashlib import shake_256
from string import ascii_lowercase, digits

from whip.config.redaction import REDACTED
from whip.pins.model import compact_text
from whip.privacy.detection import EMAIL_PATTERN, Finding, detect_personal_data, normalize_email
from whip.privacy.escapes import decode_escapes, substitute_spans

_MIN_LOCAL_PART_LENGTH = 8  # Shorter surrogates of different addresses could be equal.
_MIN_UNIQUE_LENGTH = 6
_PHONE_REPLACED_DIGITS = 6  # The country and area codes stay.
_DIGIT_SEQUENCE = re.compile(r"[0-9](?:[\s().\u2010-\u2013-]{0,3}[0-9]){6,}")
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_FIRST_DATE, _DATE_RANGE_DAYS = date(1940, 1, 1), 60 * 365
_ALPHANUMERIC = r"[0-9A-Za-z\u00c0-\u024f]"


def compute_key_id(key: bytes) -> str:
    """Return a public identifier of the redaction `key`."""
    return hmac.new(key, b"key id", "sha256").hexdigest()[:12]


def derive_surrogate(finding: Finding, key: bytes) -> str:
    """Return the surrogate of `finding`, in the normalized form of its `identity`."""
    value = finding.identity
    match finding.kind:
        case "email address":
            local_part, _, domain = value.partition("@")
            name = _scramble_text(domain.rpartition(".")[0], key, domain)
            return f"{_scramble_text(local_part.ljust(_MIN_LOCAL_PART_LENGTH, 'x'), key, value)}@{name}.example"
        case "phone number":
            return value[:-_PHONE_REPLACED_DIGITS] + _scramble_text(value[-_PHONE_REPLACED_DIGITS:], key, value)
        case "payment card":
            from stdnum import luhn

            number = value[:2] + _scramble_text(value[2:-1], key, value)
            return number + luhn.calc_check_digit(number)
        case "IBAN":
            from stdnum import iban

            account = _scramble_text(value[4:], key, value)
            return value[:2] + iban.calc_check_digits(f"{value[:2]}00{account}") + account
        case "personal data" if _ISO_DATE.fullmatch(value):
            days = int(_scramble_text("99999", key, value)) % _DATE_RANGE_DAYS
            return (_FIRST_DATE + timedelta(days)).isoformat()
        case "personal data":
            return _scramble_text(value, key, value)
        case "key":
            return REDACTED


def list_possible_surrogates(value: str, field: str, key: bytes) -> dict[str, bool]:
    """Return the fake values that redaction with `key` could substitute for `value`, in `compact_text` form.

    Each maps to whether it has `_MIN_UNIQUE_LENGTH` characters: a shorter one can occur in a pin by coincidence.
    """
    findings = detect_personal_data(value, field) or detect_personal_data(value, "phone")
    surrogates = [derive_surrogate(finding, key) for finding in (*findings, Finding("personal data", value.lower()))]
    return {text: len(text) >= _MIN_UNIQUE_LENGTH for text in map(compact_text, surrogates)}


def _scramble_text(text: str, key: bytes, identity: str) -> str:
    """Replace each letter of `text` with a letter and each digit with a digit, as `key` and `identity` determine."""
    stream = shake_256(hmac.digest(key, identity.encode(), "sha256")).digest(len(text))
    characters = []
    for index, (character, byte) in enumerate(zip(text, stream, strict=True)):
        alphabet = digits if character.isdigit() else ascii_lowercase if character.isalpha() else character
        if index == 0 and alphabet == digits and character != "0":
            alphabet = digits[1:]  # An integer keeps its number of digits.
        characters.append(alphabet[byte % len(alphabet)])
    return "".join(characters)


def _copy_case(surrogate: str, original: str) -> str:
    if original.isupper():
        return surrogate.upper()
    cased = (new.upper() if old.isupper() else new for new, old in zip(surrogate, original, strict=False))
    return "".join(cased) + surrogate[len(original) :]


class Replacer:
    """Replaces `findings` wherever they occur, in any letter case and with any separators between digits."""

    def __init__(self, findings: Iterable[Finding], key: bytes) -> None:
        self.surrogates = {finding: derive_surrogate(finding, key) for finding in findings}
        self._by_identity = {finding.identity: surrogate for finding, surrogate in self.surrogates.items()}
        self._keys = [re.escape(key) for key in sorted(self._list_identities("key"), key=len, reverse=True)]
        self._numbers = set(self._list_identities("phone number", "payment card"))
        self._number_lengths = sorted(set(map(len, self._numbers)), reverse=True)
        self._ibans = _compile_alternatives("[ -]?".join(iban) for iban in self._list_identities("IBAN"))
        # A text that contains an address or a number is replaced before it. A name may be part of an address.
        texts = set(self._list_identities("personal data"))
        outer_texts = {text for text in texts if "@" in text or _DIGIT_SEQUENCE.search(text)}
        self._outer_texts = _compile_alternatives(map(re.escape, outer_texts))
        self._texts = _compile_alternatives(map(re.escape, texts - outer_texts))

    def _list_identities(self, *kinds: str) -> list[str]:
        return [finding.identity for finding in self.surrogates if finding.kind in kinds]

    def replace_values(self, text: str) -> str:
        for key in self._keys:
            text = re.sub(key, REDACTED, text, flags=re.IGNORECASE)
        # Each step sees only text that no earlier step has replaced, so that a value has one surrogate.
        decoded, spans = decode_escapes(text), list[tuple[int, int, str]]()
        remaining = [(0, decoded)]
        for pattern, replace_match in (
            (self._outer_texts, self._replace_text),
            (EMAIL_PATTERN, self._replace_email),
            (self._ibans, self._replace_iban),
            (_DIGIT_SEQUENCE if self._numbers else None, self._replace_numbers),
            (self._texts, self._replace_text),
        ):
            if pattern is not None:
                new_parts = []
                for offset, part in remaining:
                    end = 0
                    for match in pattern.finditer(part):
                        if (replacement := replace_match(match[0])) != match[0]:
                            new_parts.append((offset + end, part[end : match.start()]))
                            end = match.end()
                            spans.append((offset + match.start(), offset + end, replacement))
                    new_parts.append((offset + end, part[end:]))
                remaining = new_parts
        return substitute_spans(text, spans)

    def _replace_email(self, address: str) -> str:
        if (surrogate := self._by_identity.get(identity := normalize_email(address))) is None:
            return address
        decoded = address.replace("%40", "@")
        surrogate = _copy_case(surrogate, decoded[: len(identity)]) + decoded[len(identity) :]
        return surrogate if "@" in address else surrogate.replace("@", "%40")

    def _replace_iban(self, iban: str) -> str:
        characters = iter(self._by_identity.get(re.sub("[ -]", "", iban).lower(), iban))
        return _copy_case(re.sub("[^ -]", lambda _: next(characters), iban), iban)

    def _replace_numbers(self, sequence: str) -> str:
        """Replace the personal numbers in `sequence`, a string of digits and separators, keeping the separators.

        A number matches only if it ends at the end of a group of digits.
        """
        groups = re.findall("[0-9]+", sequence)
        original = "".join(groups)
        replaced, end = list(original), 0
        for group in groups:
            end += len(group)
            for length in self._number_lengths:
                if length <= end and (number := original[end - length : end]) in self._numbers:
                    replaced[end - length : end] = self._by_identity[number]
                    break
        characters = iter(replaced)
        return re.sub("[0-9]", lambda _: next(characters), sequence)

    def _replace_text(self, text: str) -> str:
        return _copy_case(self._by_identity.get(text.lower(), text), text)


def _compile_alternatives(patterns: Iterable[str]) -> re.Pattern[str] | None:
    """Return a case-insensitive pattern for the longest of `patterns` that is not part of a word, or None."""
    alternatives = "|".join(sorted(patterns, key=len, reverse=True))
    return re.compile(f"(?<!{_ALPHANUMERIC})(?:{alternatives})(?!{_ALPHANUMERIC})", re.I) if alternatives else None
