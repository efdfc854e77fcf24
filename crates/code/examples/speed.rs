//! Prints what one core encodes and restores: `cargo run --release -p varve-code --example speed`.

use std::hint::black_box;
use std::time::{Duration, Instant};

/// More than the processor's caches hold.
const DATA_BYTES: usize = 256 << 20;
const STRIPE_BYTES: usize = 2 << 20;

/// Seconds for one call.
fn time(mut work: impl FnMut(usize)) -> f64 {
    work(0);
    let (began, mut calls) = (Instant::now(), 0);
    while began.elapsed() < Duration::from_millis(500) {
        calls += 1;
        work(calls);
    }
    began.elapsed().as_secs_f64() / calls as f64
}

fn main() {
    let bytes: Vec<_> = (0..DATA_BYTES).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 13) as u8).collect();
    println!(
        "| Code | Encode, GB/s | Restore a stripe without M data shards, GB/s | Restore one block, µs |"
    );
    for (data, parity) in [(2, 1), (4, 2), (8, 3), (20, 4)] {
        let shard_bytes = STRIPE_BYTES / data / 4096 * 4096;
        let shards = |call: usize, length: usize| {
            let start = call % (DATA_BYTES / STRIPE_BYTES / 2) * STRIPE_BYTES * 2;
            bytes[start..].chunks(shard_bytes).map(move |shard| &shard[..length])
        };
        let encode = time(|call| {
            let stripe: Vec<_> = shards(call, shard_bytes).take(data).collect();
            varve_code::encode(&stripe, parity, &mut |shard| _ = black_box(shard));
        });
        // The work does not depend on the bytes, so any will do for parity.
        let restore = |length| {
            time(|call| {
                let left = shards(call, length).take(data).map(Some);
                let stripe: Vec<_> = std::iter::repeat_n(None, parity).chain(left).collect();
                black_box(varve_code::restore(&stripe, data));
            })
        };
        let rate = |seconds: f64| (data * shard_bytes) as f64 / seconds / 1e9;
        let (whole, block) = (restore(shard_bytes), restore(4160));
        println!("| {data}+{parity} | {:.1} | {:.1} | {:.0} |", rate(encode), rate(whole), block * 1e6);
    }
}
