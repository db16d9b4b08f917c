"""What counts as personal data, and the shape of its surrogates."""

import re
from datetime import date

import phonenumbers
import pytest
from stdnum import iban, luhn

from whip.privacy.detection import Finding, detect_keys, detect_personal_data
from whip.privacy.surrogates import Replacer


def replace_personal_data(text, key=b"key"):
    return Replacer(detect_personal_data(text), key).replace_values(text)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("write to Ann.O'Lee+shop@mail.example.org.", "email address"),
        ("GET /users?mail=ann%40shop.example", "email address"),
        ("(415) 555-2671", "phone number"),
        ("415.555.2671", "phone number"),
        ("my order+14155552671", "phone number"),
        ("+49 30 901820", "phone number"),
        ("020 7946 0958", "phone number"),
        ("07400123456", "phone number"),
        ("call me on 4155552671", "phone number"),
        ("4111 1111 1111 1111 12/28", "payment card"),
        ("5555-5555-5555-4444", "payment card"),
        ("3782 822463 10005", "payment card"),
        ("GB82 WEST 1234 5698 7654 32 please", "IBAN"),
        ("de89370400440532013000", "IBAN"),
    ],
)
def test_personal_data_is_detected_and_its_surrogate_has_the_same_kind(text, kind):
    (original,), (surrogate,) = detect_personal_data(text), detect_personal_data(replace_personal_data(text))
    assert (original.kind, surrogate.kind) == (kind, kind)
    assert original.identity != surrogate.identity


@pytest.mark.parametrize(
    "text",
    [
        "order 4155552671",
        "4155552671",
        "ORD-415-555-2671",
        "order #4111111111111111",
        "4111111111111112",
        "112-3456789-1234567",
        "call on 2027-01-09",
        "09.01.2027 01-09-2027 2027-01-09T01:55:31.123456+01:00",
        "1799459731000000",
        "192.168.100.200",
        "3.4111111111111111 or +12345678.90",
        "score 0.3090182012",
        "logo@2x.png",
        "risk-assessment-of-the-2027-budget",
        "postgresql://app:[redacted]@db.example/app",
    ],
)
def test_order_numbers_dates_and_other_values_are_not_detected(text):
    assert detect_personal_data(text) + detect_keys(text) == []


def test_surrogates_are_valid_keep_their_format_and_depend_on_the_key():
    text = "+1 (415) 555-2671; 4111-1111-1111-1111; GB82 WEST 1234 5698 7654 32"
    phone, card, account = replace_personal_data(text).split("; ")
    assert phonenumbers.is_valid_number(phonenumbers.parse(phone))
    assert luhn.is_valid(card.replace("-", "")) and iban.is_valid(account, check_country=False)
    shapes = {re.sub("[A-Z]", "A", re.sub(r"\d", "0", value)) for value in (text, replace_personal_data(text))}
    assert len(shapes) == 1
    assert set(replace_personal_data(text, b"other").split("; ")).isdisjoint([phone, card, account])


def test_surrogate_of_date_in_listed_field_is_a_date():
    surrogate = Replacer([Finding("personal data", "1990-04-02")], b"key").replace_values("1990-04-02")
    assert date.fromisoformat(surrogate) != date(1990, 4, 2)


def test_all_spellings_of_a_value_share_one_surrogate():
    first, second, bare, lower, upper = replace_personal_data(
        "+1 415 555 2671; (415) 555-2671; 4155552671; a@b.io; A@B.IO"
    ).split(";")
    assert re.sub(r"\D", "", first)[1:] == re.sub(r"\D", "", second) == bare.strip() != "4155552671"
    assert lower.upper() == upper != " A@B.IO"
