//! What `doctor` makes of a driver and libraries that do nothing but tell their versions.
#![cfg(target_os = "linux")]

use std::process::Command;

use serde_json::Value;

use crate::support::Folder;

const NCCL_CALLS: &str = "GetErrorString GetLastError GetUniqueId CommInitRankConfig CommGetAsyncError CommAbort \
                          AllReduce ReduceScatter AllGather Send Recv GroupStart GroupEnd";

fn build(folder: &Folder, file: &str, source: &str) {
    folder.write(&format!("{file}.c"), source);
    let soname = format!("-Wl,-soname,{}", file.rsplit('/').next().unwrap());
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &soname, "-o", file, &format!("{file}.c")]).current_dir(folder.path("."));
    assert!(cc.status().unwrap().success());
}

/// On the loader's path, under the name that cudarc tries first as well. It finds no GPU.
fn driver(folder: &Folder, version: u32) {
    let source = format!(
        "int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}
         int cuInit(int flags) {{ return 100; }}
         int cuGetErrorString(int error, const char** text) {{ *text = \"no device\"; return 0; }}"
    );
    ["path/libcuda.so.1", "path/libcuda.so"].into_iter().for_each(|file| build(folder, file, &source));
}

fn toolkit(folder: &Folder, place: &str, [major, minor]: [u32; 2], suffix: &str) {
    let nvrtc = format!("int nvrtcVersion(int* a, int* b) {{ *a = {major}, *b = {minor}; return 0; }}");
    build(folder, &format!("{place}/libnvrtc.so{suffix}"), &nvrtc);
    let blas = format!("long cublasLtGetVersion(void) {{ return {major}{minor:02}01; }}");
    build(folder, &format!("{place}/libcublasLt.so{suffix}"), &blas);
}

fn nccl(folder: &Folder, minor: u32, cuda: u32) {
    let calls: String = NCCL_CALLS.split(' ').map(|name| format!("void nccl{name}(void) {{}}\n")).collect();
    let source = format!(
        "{calls}const char text[] = \"NCCL version 2.{minor}.3+cuda{cuda}.0\";
         int ncclGetVersion(int* version) {{ *version = 2{minor}03; return 0; }}"
    );
    build(folder, "path/libnccl.so.2", &source);
}

fn doctor(folder: &Folder) -> Value {
    let mut command = folder.command("doctor --json");
    command.env("LD_LIBRARY_PATH", folder.path("path")).env("CUDA_HOME", folder.path("toolkit"));
    serde_json::from_slice(&command.output().unwrap().stdout).unwrap()
}

#[track_caller]
fn refuses(report: &Value, key: &str, words: &[&str]) {
    let error = report[key]["error"].as_str().unwrap_or_default();
    assert!(words.iter().all(|word| error.contains(word)), "{}", report[key]);
}

#[test]
fn a_library_for_a_later_cuda_than_the_drivers_is_refused_with_the_right_wheel() {
    let folder = Folder::new();
    driver(&folder, 12_080);
    toolkit(&folder, "path", [13, 0], "");
    nccl(&folder, 28, 13);
    let report = doctor(&folder);
    for (key, wheel) in [("nvrtc", "cuda-nvrtc"), ("cublas_lt", "cublas"), ("nccl", "nccl")] {
        refuses(
            &report,
            key,
            &["is for CUDA 13, and the driver serves CUDA 12.8", &format!("nvidia-{wheel}-cu12")],
        );
    }
    driver(&folder, 13_000);
    let report = doctor(&folder);
    assert_eq!(
        ["nvrtc", "cublas_lt", "nccl"].map(|key| report[key]["version"].clone()),
        ["13.0", "13.0.1", "2.28.3"]
    );
    assert!(report["blockwise_fp8"]["error"].is_null());
}

#[test]
fn an_old_library_is_refused_for_what_it_lacks() {
    let folder = Folder::new();
    driver(&folder, 12_090);
    toolkit(&folder, "path", [12, 8], "");
    nccl(&folder, 25, 12);
    let report = doctor(&folder);
    assert_eq!(report["cublas_lt"]["version"], "12.8.1");
    refuses(
        &report,
        "blockwise_fp8",
        &["is version 12.8, and 12.9 or later is needed", "nvidia-cublas-cu12"],
    );
    refuses(&report, "nccl", &["is version 2.25, and 2.26 or later is needed"]);
    toolkit(&folder, "path", [12, 9], "");
    nccl(&folder, 26, 12);
    let report = doctor(&folder);
    assert!(report["blockwise_fp8"]["error"].is_null() && report["nccl"]["error"].is_null());
}

#[test]
fn of_two_installed_versions_the_driver_decides() {
    let folder = Folder::new();
    // The loader's own path comes first, where this machine has the real ones on it.
    let own = doctor(&folder);
    toolkit(&folder, "toolkit/lib64", [13, 7], ".13");
    toolkit(&folder, "toolkit/lib", [12, 7], ".12");
    let is_hidden = doctor(&folder)["nvrtc"] == own["nvrtc"] && own["nvrtc"]["error"].is_null();
    for (served, expected) in [(12_080, "12.7"), (13_000, "13.7")] {
        driver(&folder, served);
        assert!(is_hidden || doctor(&folder)["nvrtc"]["version"] == expected);
    }
}
