"""Payloads from third-party producers: aws-kinesis-agg and confluent-kafka's serializers."""

import json
from typing import NamedTuple
from uuid import uuid4

lazy from aws_kinesis_agg.aggregator import AggRecord
lazy from confluent_kafka.schema_registry import SchemaRegistryClient
lazy from confluent_kafka.schema_registry.avro import AvroSerializer
lazy from confluent_kafka.schema_registry.json_schema import JSONSerializer
lazy from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
lazy from confluent_kafka.serialization import MessageField, SerializationContext
lazy from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SCHEMA_FORMATS = ["avro", "json", "protobuf"]

_AVRO_SCHEMA = {
    "type": "record",
    "name": "Order",
    "fields": [{"name": "customer", "type": "string"}, {"name": "total", "type": "int"}],
}
_JSON_SCHEMA = {
    "title": "Order",
    "type": "object",
    "properties": {"customer": {"type": "string"}, "total": {"type": "integer"}},
}


class SerializedOrders(NamedTuple):
    payloads: list[bytes]
    subject: str
    schema_id: int


def aggregate_records(records):
    """Pack (partition key, payload) pairs into one KPL aggregate, and return it as such a pair."""
    aggregate = AggRecord()
    for partition_key, payload in records:
        assert aggregate.add_user_record(partition_key, payload), "the records exceed the size of one aggregate"
    partition_key, _, payload = aggregate.get_contents()
    return partition_key, payload


def serialize_orders(registry_url, schema_format, orders):
    """Register the Order schema under a new subject, and serialize dicts with the keys `customer` and `total`."""
    client = SchemaRegistryClient({"url": registry_url})
    if schema_format == "avro":
        serializer = AvroSerializer(client, json.dumps(_AVRO_SCHEMA))
    elif schema_format == "json":
        serializer = JSONSerializer(json.dumps(_JSON_SCHEMA), client)
    else:
        order_class = _create_protobuf_class()
        serializer = ProtobufSerializer(order_class, client)
        orders = [order_class(**order) for order in orders]
    context = SerializationContext(f"orders-{uuid4().hex[:12]}", MessageField.VALUE)
    payloads = [serializer(order, context) for order in orders]
    subject = f"{context.topic}-value"
    return SerializedOrders(payloads, subject, client.get_latest_version(subject).schema_id)


def _create_protobuf_class():
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="order.proto", package="shop", syntax="proto3")
    message = file.message_type.add(name="Order")
    message.field.add(name="customer", number=1, type=field_type.TYPE_STRING, label=field_type.LABEL_OPTIONAL)
    message.field.add(name="total", number=2, type=field_type.TYPE_INT32, label=field_type.LABEL_OPTIONAL)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Order"))
