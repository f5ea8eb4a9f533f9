//! TVM-FFI's C interface, spelled out so that the tests download no crate.

use std::ffi::{c_char, c_void, CStr};

#[repr(C)]
pub struct Any {
    kind: i32,
    length: u32,
    value: i64,
}

/// An object's header, and then a DLTensor.
#[repr(C)]
struct Tensor {
    header: [u64; 3],
    data: *mut f32,
    device: [i32; 2],
    rank: i32,
    dtype: u32,
    shape: *const i64,
}

const INTEGER: i32 = 1;
const STRING: i32 = 65;
const TENSOR: i32 = 70;

extern "C" {
    fn TVMFFIErrorSetRaisedFromCStr(kind: *const c_char, message: *const c_char);
}

unsafe fn text_of(any: &Any) -> &str {
    assert_eq!(any.kind, STRING);
    CStr::from_ptr(*(any.value as *const *const c_char).add(3)).to_str().unwrap()
}

#[no_mangle]
pub unsafe extern "C" fn __tvm_ffi_scale(_: *mut c_void, x: &Any, _: i32, _: &mut Any) -> i32 {
    if std::panic::catch_unwind(|| assert_eq!(x.kind, TENSOR)).is_err() {
        TVMFFIErrorSetRaisedFromCStr(c"TypeError".as_ptr(), c"expected a tensor".as_ptr());
        return -1;
    }
    let tensor = &*(x.value as *const Tensor);
    let values = std::slice::from_raw_parts_mut(tensor.data, *tensor.shape as usize);
    std::thread::scope(|scope| {
        for part in values.chunks_mut(2) {
            scope.spawn(|| part.iter_mut().for_each(|value| *value *= factor::FACTOR));
        }
    });
    0
}

/// Starts a program, as cuTile starts its compiler, and returns the size of the file that it wrote.
#[no_mangle]
pub unsafe extern "C" fn __tvm_ffi_run(_: *mut c_void, path: &Any, _: i32, size: &mut Any) -> i32 {
    let path = text_of(path);
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", "printf 12345 > \"$0\"", path]).status().unwrap();
    (size.kind, size.value) = (INTEGER, std::fs::metadata(path).unwrap().len() as i64);
    0
}
