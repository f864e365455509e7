import shardwire
from support.commands import run, succeeds


def test_check_asks_the_store_and_not_the_cache_and_names_every_lost_object(moto, tmp_path):
    bucket, snapshot = moto.bucket({key: key.encode() for key in "abc"}), tmp_path / "frozen"
    store = ["--option", f"endpoint_url={moto.endpoint}"]
    succeeds("snapshot", f"s3://{bucket}/", "--option", "format=objects", *store, "-o", snapshot)
    assert [each.data for each in shardwire.open(snapshot, **moto.options)] == [b"a", b"b", b"c"]
    for key in "ac":
        moto.client.delete_object(Bucket=bucket, Key=key)
    checked = run("check", snapshot, *store)
    assert checked.returncode == 1
    assert all(f"s3://{bucket}/{key} was deleted" in checked.stdout.decode() for key in "ac")
