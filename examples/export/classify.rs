// Names what a photograph shows, with the library that export_resnet.py has written to FOLDER.
//
//   rustc --edition=2021 examples/export/classify.rs -LFOLDER -Clink-arg=-Wl,-rpath,'$ORIGIN' -o FOLDER/classify
//   FOLDER/classify FOLDER/photograph.ppm FOLDER/labels.txt
use std::error::Error;
use std::ffi::CStr;
use std::os::raw::{c_char, c_int, c_void};
use std::{env, fs, ptr, str};

// As resnet.h declares them.
#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    dtype: DLDataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct DLDataType(u8, u8, u16);

const CPU: [i32; 2] = [1, 0];
const S32: DLDataType = DLDataType(0, 32, 1);
const U8: DLDataType = DLDataType(1, 8, 1);
const F32: DLDataType = DLDataType(2, 32, 1);

#[link(name = "resnet")]
extern "C" {
    fn resnet_open(context: *mut *mut c_void, threads: c_int) -> c_int;
    fn resnet_run(context: *mut c_void, inputs: *const DLTensor, outputs: *mut DLTensor) -> c_int;
    fn resnet_error(context: *const c_void) -> *const c_char;
    fn resnet_close(context: *mut c_void);
}

fn tensor<T>(data: *mut T, dtype: DLDataType, shape: &[i64]) -> DLTensor {
    let (ndim, shape) = (shape.len() as i32, shape.as_ptr());
    DLTensor { data: data.cast(), device: CPU, ndim, dtype, shape, strides: ptr::null(), byte_offset: 0 }
}

/// The class and its probability. Here the outputs are the caller's own memory.
fn classify(pixels: &[u8], height: u16, width: u16) -> Result<(usize, f32), String> {
    if pixels.len() != 3 * usize::from(height) * usize::from(width) {
        return Err("expected three bytes for each pixel".into());
    }
    let (mut best, mut probability, shape) = (0i32, 0f32, [height.into(), width.into(), 3]);
    let image = tensor(pixels.as_ptr() as *mut u8, U8, &shape);
    let mut outputs = [tensor(&mut best, S32, &[]), tensor(&mut probability, F32, &[])];
    let mut context = ptr::null_mut();
    // Each tensor's data is as large as its shape says, and both outlive the call.
    unsafe {
        let failed = resnet_open(&mut context, 0) != 0 || resnet_run(context, &image, outputs.as_mut_ptr()) != 0;
        let message = failed.then(|| CStr::from_ptr(resnet_error(context)).to_string_lossy().into_owned());
        resnet_close(context);
        message.map_or(Ok((best as usize, probability)), Err)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> = env::args_os().skip(1).collect();
    if paths.len() != 2 {
        return Err("usage: classify PHOTOGRAPH.ppm LABELS.txt".into());
    }
    let (file, labels) = (fs::read(&paths[0])?, fs::read_to_string(&paths[1])?);
    let (best, probability) = match file.splitn(5, u8::is_ascii_whitespace).collect::<Vec<_>>()[..] {
        [b"P6", width, height, b"255", pixels] => {
            classify(pixels, str::from_utf8(height)?.parse()?, str::from_utf8(width)?.parse()?)?
        }
        _ => return Err("expected a binary PPM file with 8 bits and no comments".into()),
    };
    println!("{:.1}%  {}", 100.0 * probability, labels.lines().nth(best).ok_or("there are too few labels")?);
    Ok(())
}
