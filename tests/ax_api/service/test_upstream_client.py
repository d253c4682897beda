"""A client that knows only the schema of AX v0.3.0: ours, without the fields that are numbered from 100."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ax_api.proto import ax_pb2 as ax


def upstream_messages():
    pool, schema = descriptor_pool.DescriptorPool(), descriptor_pb2.FileDescriptorProto()
    for dependency in ax.DESCRIPTOR.dependencies:
        pool.AddSerializedFile(dependency.serialized_pb)
    ax.DESCRIPTOR.CopyToProto(schema)
    for message in schema.message_type:
        for field in [field for field in message.field if field.number >= 100]:
            message.field.remove(field)
        if not any(field.HasField("oneof_index") for field in message.field):
            del message.oneof_decl[:]
        for entry in list(message.nested_type):
            if not any(field.type_name.endswith(entry.name) for field in message.field):
                message.nested_type.remove(entry)
    pool.Add(schema)
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"ax.v1alpha1.{name}"))


def test_it_reads_edits_and_writes_back_a_task_that_has_the_additions(rig, cluster):
    additions = {"deadline": "1h", "retries": 2, "ttl_after_finished": "1d", "outputs": ["a"], "record": True}
    rig.apply("Task", "a", {"batch": "7"}, gateway={"name": "absent"}, children={"max": 3}, **additions)
    before, old = rig.call("SuspendTask", name="a"), upstream_messages()
    with cluster.endpoint.channel() as channel:

        def call(method, **fields):
            kind = old(f"{method}Request")
            stub = channel.unary_unary(
                f"/ax.v1alpha1.AX/{method}", kind.SerializeToString, old("Task").FromString
            )
            return stub(kind(**fields), metadata=cluster.endpoint.metadata, timeout=30)

        task = call("GetTask", atespace=rig.atespace, name="a")
        assert task.spec.suspend and not hasattr(task.spec, "deadline")
        task.spec.debug, task.spec.suspend = True, False
        call("UpdateTask", task=task)
    before.spec.debug, before.spec.suspend = True, False
    after = rig.task("a")
    assert (after.spec, after.metadata) == (before.spec, before.metadata)
