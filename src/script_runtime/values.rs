//! Conversions between V8's values and Rust's.

use v8::{Function, Global, Local, PinScope, Value};

use super::limits::MAX_MESSAGE_BYTES;
use crate::executor::secret_mask::TRUNCATION_SUFFIX;

/// A value, or `None` if an exception is pending.
pub type Returned<'s> = Option<Local<'s, Value>>;

pub fn create_undefined<'s>(scope: &PinScope<'s, '_>) -> Returned<'s> {
    Some(v8::undefined(scope).into())
}

pub fn create_string<'s>(scope: &PinScope<'s, '_>, text: &str) -> Returned<'s> {
    v8::String::new(scope, text).map(Into::into).or_else(|| throw_error(scope, "the text is too long for a string"))
}

/// Returns `undefined` for `None`.
pub fn create_optional_string<'s>(scope: &PinScope<'s, '_>, text: Option<&str>) -> Returned<'s> {
    text.map_or_else(|| create_undefined(scope), |text| create_string(scope, text))
}

pub fn create_integer<'s>(scope: &PinScope<'s, '_>, value: u32) -> Local<'s, Value> {
    v8::Integer::new_from_unsigned(scope, value).into()
}

pub fn create_uint8_array<'s>(scope: &PinScope<'s, '_>, bytes: Vec<u8>) -> Returned<'s> {
    let length = bytes.len();
    let store = v8::ArrayBuffer::new_backing_store_from_vec(bytes).make_shared();
    let buffer = v8::ArrayBuffer::with_backing_store(scope, &store);
    Some(v8::Uint8Array::new(scope, buffer, 0, length)?.into())
}

/// Lone surrogates become U+FFFD.
pub fn read_string(scope: &PinScope, value: Local<Value>) -> Option<String> {
    Some(value.to_string(scope)?.to_rust_string_lossy(scope))
}

/// Reads a string as text that PostgreSQL can store, truncated to `MAX_MESSAGE_BYTES`. Returns `None` for other types.
pub fn read_message(scope: &PinScope, value: Local<Value>) -> Option<String> {
    let string = value.try_cast::<v8::String>().ok()?;
    if string.length() * 3 <= MAX_MESSAGE_BYTES {
        return Some(string.to_rust_string_lossy(scope).replace('\0', "\u{fffd}"));
    }
    let mut units = vec![0; string.length().min(MAX_MESSAGE_BYTES + 1)];
    string.write_v2(scope, 0, &mut units, v8::WriteFlags::empty());
    let mut text = String::from_utf16_lossy(&units).replace('\0', "\u{fffd}");
    if text.len() > MAX_MESSAGE_BYTES {
        text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES));
        text.push_str(TRUNCATION_SUFFIX);
    }
    Some(text)
}

pub fn read_bytes(scope: &PinScope, value: Local<Value>) -> Option<Vec<u8>> {
    let view = value.try_cast::<v8::ArrayBufferView>().ok().or_else(|| throw_error(scope, "expected bytes"))?;
    let mut bytes = vec![0; view.byte_length()];
    view.copy_contents(&mut bytes);
    Some(bytes)
}

/// Defines an own property, whatever setters a script has added to the prototypes.
pub fn define_property(scope: &PinScope, object: Local<Value>, key: &str, value: Local<Value>) -> Option<()> {
    object.to_object(scope)?.create_data_property(scope, create_string(scope, key)?.cast(), value).map(drop)
}

pub fn call_function<'s>(
    scope: &PinScope<'s, '_>,
    function: &Global<Function>,
    arguments: &[Local<Value>],
) -> Returned<'s> {
    Local::new(scope, function).call(scope, v8::undefined(scope).into(), arguments)
}

pub fn throw_error<T>(scope: &PinScope, message: &str) -> Option<T> {
    scope.throw_exception(v8::Exception::error(scope, v8::String::new(scope, message)?));
    None
}
