"""Archives as `docker save` writes them, before Docker 25 and since."""

import gzip
import json
import subprocess
import tarfile

import pytest

from substrate.errors import ImageError
from substrate.images import ImageCache
from substrate.images.image import host_path
from substrate.images.oci import TAG
from substrate.images.pulling import pull
from substrate.images.saved import ATTACHED_TO, FULL_NAME
from substrate.provision.programs import conda_program
from tests.support.registry import build_image, entry, layer, tar_of

BASE = layer({"base": b"shared"})
IMAGES = {
    name: build_image([BASE, layer({"file": name.encode()})], env={"A": "b"})
    for name in ("app:latest", "team/tool:latest", "example.com:5000/app:v2")
}


@pytest.fixture
def cache(tmp_path):
    return ImageCache(tmp_path / "cache")


def manifest_of(image):
    return json.loads(image.blobs[image.descriptor["digest"]][1])


def before_docker_25(images):
    files, links, listed = {}, [], []
    for number, (name, image) in enumerate(images.items()):
        manifest, paths = manifest_of(image), [f"{number}-{n}/layer.tar" for n in range(2)]
        files[f"{number}.json"] = image.blobs[manifest["config"]["digest"]][1]
        for path, each in zip(paths, manifest["layers"], strict=True):
            if number and path == paths[0]:
                links.append(entry(path, type=tarfile.SYMTYPE, linkname="../0-0/layer.tar"))
            else:
                files[path] = gzip.decompress(image.blobs[each["digest"]][1])
        listed.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": paths})
    return tar_of(files | {"manifest.json": json.dumps(listed).encode()}, *links)


def since_docker_25(images, indexed=True):
    def path(digest):
        return f"blobs/{digest.replace(':', '/')}"

    files, index, listed = {}, [], []
    for name, image in images.items():
        manifest = manifest_of(image)
        files |= {path(digest): content for digest, (_, content) in image.blobs.items()}
        full_name = name if "." in name else f"docker.io/{'' if '/' in name else 'library/'}{name}"
        index.append(image.descriptor | {"annotations": {FULL_NAME: full_name, TAG: name.rpartition(":")[2]}})
        layers = [path(each["digest"]) for each in manifest["layers"]]
        listed.append({"Config": path(manifest["config"]["digest"]), "RepoTags": [name], "Layers": layers})
    index.append({"digest": "sha256:" + "0" * 64, "annotations": {ATTACHED_TO: index[0]["digest"]}})
    documents = {"index.json": {"manifests": index if indexed else None}, "manifest.json": listed}
    return tar_of(files | {name: json.dumps(content).encode() for name, content in documents.items()})


def with_an_empty_index(images):
    return since_docker_25(images, indexed=False)


every_format = pytest.mark.parametrize("save", [before_docker_25, since_docker_25, with_an_empty_index])


@every_format
def test_the_only_image_needs_no_name(cache, tmp_path, save):
    image = IMAGES["app:latest"]
    (tmp_path / "app.tar.gz").write_bytes(gzip.compress(save({"app:latest": image})))
    loaded = pull(cache, f"docker-archive:{tmp_path}/app.tar.gz")
    assert loaded == pull(cache, image.save(tmp_path / "oci.tar")) and loaded.env["A"] == "b"


@every_format
def test_one_of_several_images_is_chosen_by_name(cache, tmp_path, save):
    (path := tmp_path / "all.tar").write_bytes(save(IMAGES))
    spellings = {name: name for name in IMAGES} | {
        "app": "app:latest",
        "docker.io/team/tool": "team/tool:latest",
        "v2": "example.com:5000/app:v2",
    }
    for written, name in spellings.items():
        image = pull(cache, f"docker-archive:{path}:{written}")
        assert [host_path(image, file).read_text() for file in ("/file", "/base")] == [name, "shared"]
    for suffix, complaint in (("", "several images"), (":latest", "several images"), (":app:v2", "no image")):
        with pytest.raises(ImageError, match=f"{complaint}.*team/tool:latest"):
            pull(cache, f"oci-archive:{path}{suffix}")


def test_an_altered_layer_is_refused(cache, tmp_path):
    (path := tmp_path / "all.tar").write_bytes(before_docker_25(IMAGES).replace(b"shared", b"forged"))
    with pytest.raises(ImageError, match="is damaged"):
        pull(cache, f"docker-archive:{path}:app")


def test_what_skopeo_and_podman_write_loads(cache, tmp_path):
    source = IMAGES["app:latest"].save(tmp_path / "oci.tar")
    target = f"docker-archive:{tmp_path}/docker.tar:app:v1"
    skopeo = [conda_program("skopeo", "skopeo"), "--insecure-policy", f"--tmpdir={tmp_path}"]
    private = {"HOME": str(tmp_path), "_CONTAINERS_ROOTLESS_UID": "1"}
    subprocess.run([*skopeo, "copy", "--quiet", source, target], env=private, check=True)
    assert pull(cache, target) == pull(cache, source)
