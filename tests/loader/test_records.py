"""What pip's records say, where the files say otherwise."""


def record(lab, project, version, requires="", files=()):
    folder = f"site/{project}-{version}.dist-info"
    lab.write(f"{folder}/METADATA", f"Name: {project}\nVersion: {version}\n{requires}")
    lab.write(f"{folder}/RECORD", "".join(f"{path},sha256=x,{size}\n" for path, size in files))


def pip_install(lab):
    lab.tensorrt_libraries("site/tensorrt_libs", "10.16.1")
    lab.tensorrt_package("10.16.1", libs_wheel=[])
    record(lab, "tensorrt_cu13", "10.16.1")


def problems(lab):
    report = lab.trtsafe("doctor").stdout
    assert "Versions" in report
    return report.partition("Problem:")[2]


def test_pip_lists_tensorrt_but_its_folder_is_gone(linux):
    pip_install(linux)
    record(linux, "tensorrt", "10.16.1")
    assert problems(linux) == ""
    (linux.site / "tensorrt/__init__.py").unlink()
    (linux.site / "tensorrt").rmdir()
    linux.fails_alone("import tensorrt", "ModuleNotFoundError")
    assert "install --force-reinstall --no-deps tensorrt-cu13==10.16.1" in problems(linux)


def test_pip_lists_another_version_than_loads(linux):
    pip_install(linux)
    record(linux, "tensorrt", "10.0.1")
    assert "pip lists tensorrt 10.0.1, but the tensorrt that loads is 10.16.1" in problems(linux)
    assert linux.loads("import tensorrt")("nvinfer:10") == ["site/tensorrt_libs"]


def test_a_wheel_for_another_cuda_has_overwritten_torchs_nccl(linux):
    path = "nvidia/nccl/lib/libnccl.so.2"
    for cuda, symbols in ((11, ["ncclCommRegister"]), (12, [f"ncclOther{number}" for number in range(300)])):
        size = linux.library("site/nvidia/nccl/lib", "nccl:2", symbols).stat().st_size
        record(linux, f"nvidia_nccl_cu{cuda}", f"2.{cuda}.3", files=[(path, size)])
    linux.beside = ["-Wl,-rpath,$ORIGIN/../../nvidia/nccl/lib"]
    linux.torch({"nccl:2": ["ncclCommRegister"]})
    record(linux, "torch", "2.0.1", 'Requires-Dist: nvidia-nccl-cu11 ==2.11.3 ; platform_system == "Linux"')
    linux.fails_alone("import torch", "undefined symbol: ncclCommRegister")
    fix = "install --force-reinstall --no-deps nvidia-nccl-cu11==2.11.3"
    linux.explains("import torch", "nvidia-nccl-cu12 2.12.3 has overwritten", path, fix)
    linux.library("site/nvidia/nccl/lib", "nccl:2", ["ncclCommRegister"])
    assert "overwritten" not in problems(linux)
