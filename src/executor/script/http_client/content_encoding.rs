//! Decompresses a response body. No intermediate or final result exceeds the size limit.

use std::io::Read;

use brotli_decompressor::{BrotliDecoderParameter, Decompressor};
use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use reqwest::header::{CONTENT_ENCODING, HeaderMap, TRANSFER_ENCODING};

/// Each encoding costs up to the size limit in decompression work.
const MAX_ENCODING_COUNT: usize = 5;
const BROTLI_BUFFER_BYTES: usize = 8 << 10;
/// hyper decodes `chunked`. Misconfigured servers and object stores send the last three for an uncompressed body.
const NO_OP_ENCODINGS: [&str; 6] = ["", "identity", "chunked", "none", "utf-8", "utf8"];

#[derive(Debug, PartialEq, Eq)]
pub enum DecodeError {
    TooLarge,
    Invalid(String),
}

#[derive(Debug, Clone, Copy)]
enum Encoding {
    Gzip,
    Deflate,
    Brotli,
}

/// Reverses the encodings that `headers` declare. An empty `body`, as for HEAD, 204 and 304, is not encoded.
pub async fn decode_body(headers: &HeaderMap, body: Vec<u8>, max_bytes: u64) -> Result<Vec<u8>, DecodeError> {
    let encodings = if body.is_empty() { Vec::new() } else { parse_encodings(headers)? };
    if encodings.is_empty() {
        return Ok(body);
    }
    let decode = move || encodings.iter().rev().try_fold(body, |body, encoding| encoding.decompress(&body, max_bytes));
    tokio::task::spawn_blocking(decode).await.map_err(|error| DecodeError::Invalid(error.to_string()))?
}

/// Returns the encodings in the order in which the server applied them.
fn parse_encodings(headers: &HeaderMap) -> Result<Vec<Encoding>, DecodeError> {
    let mut encodings = Vec::new();
    for header in [CONTENT_ENCODING, TRANSFER_ENCODING] {
        for value in headers.get_all(&header) {
            for name in String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase().split(',').map(str::trim) {
                encodings.push(match name {
                    "gzip" | "x-gzip" => Encoding::Gzip,
                    "deflate" => Encoding::Deflate,
                    "br" => Encoding::Brotli,
                    _ if NO_OP_ENCODINGS.contains(&name) => continue,
                    _ => {
                        let cause = format!("{header} {name:?} is not supported; expected gzip, deflate or br");
                        return Err(DecodeError::Invalid(cause));
                    }
                });
            }
        }
    }
    if encodings.len() > MAX_ENCODING_COUNT {
        let cause = format!("the body has {} encodings, and the maximum is {MAX_ENCODING_COUNT}", encodings.len());
        return Err(DecodeError::Invalid(cause));
    }
    Ok(encodings)
}

impl Encoding {
    fn decompress(self, input: &[u8], max_bytes: u64) -> Result<Vec<u8>, DecodeError> {
        let (name, decoder): (&str, Box<dyn Read>) = match self {
            Encoding::Gzip => ("gzip", Box::new(MultiGzDecoder::new(input))),
            Encoding::Deflate if has_zlib_header(input) => ("deflate", Box::new(ZlibDecoder::new(input))),
            // RFC 9110, section 8.4.1.2: some servers omit the zlib wrapper.
            Encoding::Deflate => ("deflate", Box::new(DeflateDecoder::new(input))),
            Encoding::Brotli => {
                let mut decoder = Decompressor::new(input, BROTLI_BUFFER_BYTES);
                // The large-window extension is not part of `br`, and lets the input demand a 1 GB ring buffer.
                decoder.set_parameter(BrotliDecoderParameter::BROTLI_DECODER_PARAM_LARGE_WINDOW, 0);
                ("br", Box::new(decoder))
            }
        };
        let mut output = Vec::new();
        match decoder.take(max_bytes.saturating_add(1)).read_to_end(&mut output) {
            Ok(byte_count) if byte_count as u64 > max_bytes => Err(DecodeError::TooLarge),
            Ok(_) => Ok(output),
            Err(error) => Err(DecodeError::Invalid(format!("invalid {name} data: {error}"))),
        }
    }
}

/// RFC 1950, section 2.2: the compression method is 8, and the first two bytes are a multiple of 31.
fn has_zlib_header(input: &[u8]) -> bool {
    matches!(*input, [method, flags, ..] if method & 0x0f == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31))
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::bufread::{DeflateEncoder, GzEncoder, ZlibEncoder};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn compress_in_each_format(data: &[u8], level: u32) -> [(Encoding, Vec<u8>); 3] {
        let level = Compression::new(level);
        let encoders: [(Encoding, Box<dyn Read>); 3] = [
            (Encoding::Gzip, Box::new(GzEncoder::new(data, level))),
            (Encoding::Deflate, Box::new(ZlibEncoder::new(data, level))),
            (Encoding::Deflate, Box::new(DeflateEncoder::new(data, level))),
        ];
        encoders.map(|(encoding, mut encoder)| {
            let mut compressed = Vec::new();
            encoder.read_to_end(&mut compressed).unwrap();
            (encoding, compressed)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn size_limit_is_exact(data in "[a-dé]{1,300}", level in 0..10_u32) {
            for (encoding, compressed) in compress_in_each_format(data.as_bytes(), level) {
                prop_assert_eq!(encoding.decompress(&compressed, data.len() as u64), Ok(data.clone().into_bytes()));
                prop_assert_eq!(encoding.decompress(&compressed, data.len() as u64 - 1), Err(DecodeError::TooLarge));
            }
        }

        #[test]
        fn truncated_input_is_invalid(data in "[a-dé]{1,300}", level in 0..10_u32, end: prop::sample::Index) {
            for (encoding, compressed) in compress_in_each_format(data.as_bytes(), level) {
                let result = encoding.decompress(&compressed[..1 + end.index(compressed.len() - 1)], u64::MAX);
                prop_assert!(matches!(result, Err(DecodeError::Invalid(_))), "{:?}: {:?}", encoding, result);
            }
        }
    }
}
