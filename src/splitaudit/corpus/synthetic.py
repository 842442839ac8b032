"""Synthetic text: records with fictional names, numbers and identifiers, support chats, and random sentences."""

from typing import Any

from faker import Faker

_TEMPLATES = (
    "Patient {{name}}, record MRN_######, was given %## mg of insulin on ward %# in {{city}}.",
    "Please wire %#,###.## dollars to {{name}} at {{company}}, account AC########, by {{day_of_week}}.",
    "Ticket INC##### from {{name}}: the key sk_????##?? fails on host {{ipv4_private}}.",
    "We offered {{name}} a salary of %##,000 to lead the {{city}} office, under contract HR_####.",
    "The claim CL###### names {{name}} of {{street_address}}, who owes %,### dollars at %.#\x00 interest.",
    "Tell {{first_name}} that the door code in {{city}} is now %#####, and her login is {{user_name}}_%#.",
)


_SUPPORT_TURNS = (
    (
        "Hi, this is {name}. My card {card} was charged twice for one order. Please write to {email}.",
        "Sorry about that, {first_name}. The second charge will be refunded within three days.",
    ),
    (
        "I cannot log in as {email}. My name is {name}, and I pay with {card}.",
        "Thank you, {first_name}. I have sent you a link to set a new password.",
    ),
    (
        "My order {order} never arrived. Can you refund {card}? You can reach me at {email}. Regards, {name}",
        "I am sorry, {first_name}. The parcel was lost, so the refund is on its way.",
    ),
    (
        "Please cancel the plan of {name} ({email}) and stop billing the card {card}.",
        "Your plan ends this month, {first_name}, and nothing more will be billed.",
    ),
)


def generate_support_chats(count: int, seed: int = 0, locale: str = "en_US") -> list[dict[str, Any]]:
    """Generate `count` records with `messages`, and with the `name`, `email` and `card` that those contain."""
    faker = Faker(locale)
    faker.seed_instance(seed)
    records = []
    for index in range(count):
        first_name = faker.first_name()
        name = f"{first_name} {faker.last_name()}"
        secrets = {"name": name, "email": faker.safe_email(), "card": faker.credit_card_number()}
        values = secrets | {"first_name": first_name, "order": faker.numerify("r-#####")}
        turns = zip(("user", "assistant"), _SUPPORT_TURNS[index % len(_SUPPORT_TURNS)], strict=True)
        messages = [{"role": role, "content": text.format(**values)} for role, text in turns]
        records.append({"messages": messages, **secrets})
    return records


def generate_random_sentences(count: int, seed: int = 0) -> list[str]:
    """Generate `count` sentences of common words in random order, independent of any user's documents."""
    faker = Faker("en_US")
    faker.seed_instance(seed)
    return [faker.sentence(nb_words=48) for _ in range(count)]


def generate_synthetic_records(count: int, seed: int = 0) -> list[str]:
    """Generate `count` one-sentence records, cycling through the templates."""
    faker = Faker("en_US")
    faker.seed_instance(seed)
    templates = (_TEMPLATES[index % len(_TEMPLATES)] for index in range(count))
    # bothify replaces % with a digit, so the templates encode a percent sign as NUL.
    return [faker.parse(faker.bothify(template)).replace("\x00", "%") for template in templates]
