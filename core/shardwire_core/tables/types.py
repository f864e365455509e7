"""Decides which Arrow types differ only in form, and finds the one that holds them all.

Form is what a writer chooses without changing a value: large or small offsets, views, dictionaries,
marks of "required", the order of a struct's members, and the type null where there are no values.
Servers unite the types of their files by these rules, and clients those of their servers.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardwire_core.tables.tensors import MARK, tensor_mark

LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
_WITHOUT_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_SMALL_AND_LARGE = ((pa.string(), pa.large_string()), (pa.binary(), pa.large_binary()))


class DifferentTypes(ValueError):
    """Two types differ in more than form."""


def plain(field: pa.Field, tensors: bool = True) -> pa.Field:
    """Returns the field without dictionaries, views, marks of "required" or foreign metadata.

    With `tensors`, other libraries' tensor types become their storage type, marked with the shape.
    """
    type, mark = field.type, tensor_mark(field) if tensors else None
    if pa.types.is_dictionary(type):
        type = plain(field.with_type(type.value_type), tensors).type
    elif isinstance(type, pa.BaseExtensionType):
        storage = plain(pa.field("", type.storage_type), tensors).type
        type = storage if mark else _with_storage(type, storage)
    elif members := members_of(type):
        type = with_members(type, [plain(member, tensors) for member in members])
    elif pa.types.is_string_view(type) or pa.types.is_binary_view(type):
        type = _WITHOUT_VIEWS[type]
    return pa.field(field.name, type, metadata=mark and {MARK: mark})


def united(first: pa.Field, second: pa.Field) -> pa.Field:
    """Returns the field that holds the values of two plain ones. Raises DifferentTypes."""
    one, other = first.type, second.type
    if pa.types.is_null(one) or pa.types.is_null(other):
        return second.with_name(first.name) if pa.types.is_null(one) else first
    if (first.metadata or {}).get(MARK) != (second.metadata or {}).get(MARK):
        raise DifferentTypes
    if isinstance(one, pa.BaseExtensionType) and isinstance(other, pa.BaseExtensionType):
        storage = united(pa.field("", one.storage_type), pa.field("", other.storage_type)).type
        one, other = _with_storage(one, storage), _with_storage(other, storage)
        if one == other and _parameters(one) == _parameters(other):
            return first.with_type(one)
    elif pa.types.is_struct(one) and pa.types.is_struct(other):
        return first.with_type(pa.struct(united_members(list(one), list(other))))
    elif (isinstance(one, LISTS) and isinstance(other, LISTS)) or _same_container(one, other):
        members = list(map(united, members_of(one), members_of(other)))
        return first.with_type(with_members(other if _is_large(other) else one, members))
    elif one == other:
        return first
    for pair in _SMALL_AND_LARGE:
        if one in pair and other in pair:
            return first.with_type(pair[1])
    raise DifferentTypes


def united_members(first: Sequence[pa.Field], second: Sequence[pa.Field]) -> list[pa.Field]:
    """Unites two structs or schemas by name, in the order of the first. Raises DifferentTypes."""
    names, named = [field.name for field in first], {field.name: field for field in second}
    if names != [field.name for field in second]:
        if len(named) < len(second) or sorted(names) != sorted(named):
            raise DifferentTypes
        second = [named[name] for name in names]
    return list(map(united, first, second))


def united_schema(first: bytes, second: bytes) -> bytes | None:
    """Unites two serialized schemas. None if they differ in more than form, or are no schemas."""
    try:
        one, other = (list(pa.ipc.read_schema(pa.py_buffer(each))) for each in (first, second))
        return bytes(pa.schema(united_members(one, other)).serialize())
    except (pa.ArrowException, OSError, ValueError, RecursionError):
        return None


def members_of(type: pa.DataType) -> list[pa.Field]:
    """Returns a struct's members, a list's item, or a map's key and item."""
    if pa.types.is_map(type):
        return [type.key_field, type.item_field]
    if isinstance(type, pa.BaseExtensionType):
        return members_of(type.storage_type)
    return [type.field(at) for at in range(type.num_fields)]


def with_members(type: pa.DataType, members: Sequence[pa.Field]) -> pa.DataType:
    """Builds the same kind of struct, map or list around other members. A view becomes a list."""
    if pa.types.is_struct(type):
        return pa.struct(members)
    if pa.types.is_map(type):
        return pa.map_(members[0].with_nullable(False), members[1])
    if pa.types.is_fixed_size_list(type):
        return pa.list_(members[0], type.list_size)
    return pa.large_list(members[0]) if _is_large(type) else pa.list_(members[0])


def fields_in(field: pa.Field) -> Iterator[pa.Field]:
    """Yields the field and all those inside it."""
    yield field
    for member in members_of(field.type):
        yield from fields_in(member)


def _is_large(type: pa.DataType) -> bool:
    return isinstance(type, pa.LargeListType | pa.LargeListViewType)


def _same_container(one: pa.DataType, other: pa.DataType) -> bool:
    if pa.types.is_fixed_size_list(one) and pa.types.is_fixed_size_list(other):
        return bool(one.list_size == other.list_size)
    return bool(pa.types.is_map(one) and pa.types.is_map(other))


def _with_storage(type: pa.BaseExtensionType, storage: pa.DataType) -> pa.DataType:
    """Builds the same extension type over another form of its storage."""
    if isinstance(type, pa.JsonType):
        return pa.json_(storage)
    if isinstance(type, pa.OpaqueType):
        return pa.opaque(storage, type.type_name, type.vendor_name)
    if isinstance(type, pa.FixedShapeTensorType):
        order = type.permutation  # which some writers give even if it changes nothing
        order = order if order and order != sorted(order) else None
        return pa.fixed_shape_tensor(storage.value_type, type.shape, type.dim_names, order)
    if isinstance(type, pa.ExtensionType) and storage != type.storage_type:
        return type.__arrow_ext_deserialize__(storage, _parameters(type))
    return type


def _parameters(type: pa.DataType) -> bytes:
    """Returns what an extension type written in Python stores, which its `==` ignores."""
    return bytes(type.__arrow_ext_serialize__()) if isinstance(type, pa.ExtensionType) else b""
