"""A Kafka consumer whose failures raise errors that name the cause and the remedy."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from threading import Event
from typing import Any

lazy from confluent_kafka import Consumer, KafkaError, KafkaException

from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.retry import call_with_retry
from kinesis_vcr.sources.kafka.settings import MSK_IAM, KafkaSettings
lazy from kinesis_vcr.sources.kafka.msk_iam import create_token_callback

_RETRY_TIMEOUT_SECONDS = 15
_CALL_TIMEOUT_SECONDS = 3  # short, since a signal cannot interrupt a call
_POLL_SECONDS = 0.1

_DEFAULT_ADVICE = "Check --bootstrap, and whether the listener requires --tls, --user or --client-cert."
# The errors that are not retried, by librdkafka's name.
_ADVICE_BY_ERROR_NAME = {
    "_AUTHENTICATION": "Check --user, the password and --mechanism.",
    "_SSL": "Check that the port accepts TLS, and that --cert is the CA of the broker's certificate.",
    "UNKNOWN_TOPIC_OR_PART": "The topic does not exist. Check --topic and --bootstrap.",
    "TOPIC_EXCEPTION": "Check --topic.",
    "TOPIC_AUTHORIZATION_FAILED": "Grant this identity Describe and Read on the topic.",
    "GROUP_AUTHORIZATION_FAILED": "Grant this identity Read on the group, or name another with --group.",
    "UNKNOWN_MEMBER_ID": "Other consumers are using the group. Name another with --group.",
}
_CLIENT_CERTIFICATE_ADVICE = "The listener requires a client certificate that it trusts. Check --client-cert."
# librdkafka has one code for all SASL errors and one for all TLS errors, so only the message identifies these.
_ADVICE_BY_MESSAGE = {
    "Unsupported SASL mechanism": "Pass --mechanism with one that the broker supports.",
    "Request not valid in current SASL state": "The listener does not use SASL. Omit --user and --mechanism.",
    "alert certificate required": _CLIENT_CERTIFICATE_ADVICE,
    "alert bad certificate": _CLIENT_CERTIFICATE_ADVICE,
    "alert certificate unknown": _CLIENT_CERTIFICATE_ADVICE,
    "alert unknown ca": _CLIENT_CERTIFICATE_ADVICE,
    "ssl.ca.location": "Give --cert a PEM file.",
    "ssl.certificate.location": "Give --client-cert a PEM file.",
    "ssl.key.location": "Give --client-key the certificate's PEM key. If it is encrypted, set VCR_KAFKA_KEY_PASSWORD.",
}


class BrokerErrors:
    """Keeps the most informative error from librdkafka's callback, since its calls report only a timeout."""

    def __init__(self) -> None:
        self.cause: KafkaError | None = None

    @property
    def is_fatal(self) -> bool:
        return self.cause is not None and _is_fatal(self.cause)

    def record_error(self, error: KafkaError) -> None:
        get_logger().debug("kafka", error=error.str())
        if error.name() != "_ALL_BROKERS_DOWN" and not self.is_fatal:
            self.cause = error


class KafkaConnection:
    def __init__(self, settings: KafkaSettings, consumer: Consumer, broker_errors: BrokerErrors) -> None:
        self.settings, self.consumer, self.broker_errors = settings, consumer, broker_errors

    def call_broker[Result](self, action: str, call: Callable[[float], Result], stop: Event | None = None) -> Result:
        """Return `call(timeout_seconds)`, retrying transient errors. `action` starts the message of a failure.

        The consumer must have no assignment, because the polls that run its callbacks would discard a message.
        """

        def call_once() -> Result:
            try:
                self.consumer.poll(0)  # runs the callback that refreshes an OAuth token
                return call(_CALL_TIMEOUT_SECONDS)
            except KafkaException as exception:
                self.consumer.poll(_POLL_SECONDS)
                if self.broker_errors.cause and not _is_fatal(exception.args[0]):
                    raise KafkaException(self.broker_errors.cause) from exception
                raise

        def is_retryable(exception: BaseException) -> bool:
            return isinstance(exception, KafkaException) and not _is_fatal(exception.args[0])

        try:
            result = call_with_retry(
                call_once, timeout_seconds=_RETRY_TIMEOUT_SECONDS, is_retryable=is_retryable, stop=stop
            )
        except KafkaException as exception:
            raise VcrError(self.describe_error(action, exception.args[0])) from exception
        self.broker_errors.cause = None
        return result

    def describe_error(self, action: str, error: KafkaError) -> str:
        advice = _ADVICE_BY_ERROR_NAME.get(error.name(), _DEFAULT_ADVICE)
        if error.name() == "_AUTHENTICATION" and self.settings.mechanism == MSK_IAM:
            advice = "Check --profile and --region, and that this identity is allowed kafka-cluster:Connect."
        advice = _find_advice(error.str()) or advice
        return f"{action} at {self.settings.bootstrap_servers}: {error.str().rstrip('.')}. {advice}"


@contextmanager
def open_connection(settings: KafkaSettings, overrides: Mapping[str, Any]) -> Iterator[KafkaConnection]:
    """Create a consumer with the properties of `settings` and `overrides`, and close it after the block."""
    broker_errors = BrokerErrors()
    properties = {**settings.build_properties(), **overrides, "error_cb": broker_errors.record_error}
    if settings.mechanism == MSK_IAM:
        properties["oauth_cb"] = create_token_callback(settings.aws, settings.msk_region)
    try:
        consumer = Consumer(properties)
    except (KafkaException, TypeError, ValueError) as error:
        message = error.args[0].str() if isinstance(error, KafkaException) else str(error)
        advice = _find_advice(message) or "Check -X and --config."
        raise VcrError(f"Cannot configure the Kafka client: {message.rstrip('.')}. {advice}") from error
    with closing(consumer):
        yield KafkaConnection(settings, consumer, broker_errors)


def _find_advice(message: str) -> str | None:
    return next((advice for text, advice in _ADVICE_BY_MESSAGE.items() if text in message), None)


def _is_fatal(error: KafkaError) -> bool:
    return error.name() in _ADVICE_BY_ERROR_NAME or _find_advice(error.str()) is not None
