//! Joins the nodes' samples of their reads into one curve of misses against the size of the cache.

use crate::wire::{MissRatio, WorkingSet};
use varve_node::Node;
use varve_node::reuse::Reuse;

pub(super) const TOPIC: &str = "reuse";
const BLOCK_BYTES: f64 = 4096.0;
/// With less, the sample has only a few blocks.
const LEAST_TOUCHED_BYTES: f64 = (4 << 20) as f64;
const HITS_IN_WORKING_SET: f64 = 0.95;
/// The curve's sizes are powers of two, of which the last holds everything.
const POINTS: u32 = 12;

fn total(nodes: &[Reuse], of: impl Fn(&Reuse) -> f64) -> f64 {
    nodes.iter().map(of).sum()
}

/// Each node's reads get a part of the cache in proportion to all that they touch.
fn miss_ratio(nodes: &[Reuse], cache_bytes: f64) -> f64 {
    let part = cache_bytes / total(nodes, |node| node.touched_bytes);
    total(nodes, |node| node.reads * node.miss_ratio(node.touched_bytes * part))
        / total(nodes, |node| node.reads)
}

fn estimate(heard: &[Reuse], nodes: usize, cache_bytes: Option<u64>) -> WorkingSet {
    let (touched_bytes, reads) = (total(heard, |node| node.touched_bytes), total(heard, |node| node.reads));
    let mut found = WorkingSet {
        nodes_heard: heard.len(),
        nodes,
        read_bytes: (reads * BLOCK_BYTES) as u64,
        touched_bytes: touched_bytes as u64,
        working_set_bytes: 0,
        cache_bytes,
        miss_ratio: None,
        curve: vec![],
    };
    if touched_bytes < LEAST_TOUCHED_BYTES || reads == 0.0 {
        return found;
    }
    // Sizes are counted in steps of 9%, so the last hits may lie that far beyond all that was touched.
    let whole_bytes = ((touched_bytes * 1.1) as u64).next_power_of_two();
    let hits = |bytes: u64| 1.0 - miss_ratio(heard, bytes as f64);
    // With fewer, what looks like hits is the sample's error.
    if hits(whole_bytes) > 1.0 - HITS_IN_WORKING_SET {
        let (wanted, mut too_small, mut enough) = (hits(whole_bytes) * HITS_IN_WORKING_SET, 0, whole_bytes);
        while enough - too_small > BLOCK_BYTES as u64 {
            let middle = too_small.midpoint(enough);
            *(if hits(middle) >= wanted { &mut enough } else { &mut too_small }) = middle;
        }
        found.working_set_bytes = enough.min(found.touched_bytes);
    }
    let sizes = (0..POINTS).rev().map(|halvings| whole_bytes >> halvings).filter(|&bytes| bytes >= 1 << 20);
    found.curve =
        sizes.map(|cache_bytes| MissRatio { cache_bytes, miss_ratio: 1.0 - hits(cache_bytes) }).collect();
    found.miss_ratio = cache_bytes.map(|bytes| 1.0 - hits(bytes));
    found
}

pub(crate) async fn working_set(node: &Node) -> Result<WorkingSet, varve_node::Error> {
    node.check_can_inquire("the working set cannot be estimated")?;
    let (report, heard) = tokio::join!(node.report(), super::gather::<Reuse>(node, TOPIC));
    let heard: Vec<_> = heard.into_iter().map(|(_, reuse)| reuse).collect();
    let caches = report.pools.iter().filter_map(|pool| pool.cache.as_ref());
    let cache_bytes = caches.map(|cache| cache.flash_blocks * BLOCK_BYTES as u64).reduce(|a, b| a + b);
    Ok(estimate(&heard, node.roster().nodes.len(), cache_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Arc;
    use varve_io::mix;
    use varve_node::reuse::{Probe, Sampler};

    const BLOCK: u64 = BLOCK_BYTES as u64;
    const BLOCKS: u64 = 1 << 17;
    const READS: u64 = 600_000;

    /// The misses of a real list of blocks, from which the least recently used is evicted.
    fn exact(trace: &[u64], cache_blocks: u64) -> f64 {
        let (mut last_read, mut oldest, mut held, mut misses) = (vec![None; 2 * BLOCKS as usize], 0, 0, 0);
        for (now, &block) in trace.iter().enumerate() {
            if last_read[block as usize].replace(now).is_none() {
                (misses, held) = (misses + 1, held + 1);
            }
            while held > cache_blocks {
                let last = &mut last_read[trace[oldest] as usize];
                held -= u64::from(last.take_if(|last| *last == oldest).is_some());
                oldest += 1;
            }
        }
        f64::from(misses) / trace.len() as f64
    }

    fn sample(sampler: &Arc<Sampler>, trace: impl IntoIterator<Item = u64>) -> Reuse {
        let probe = Probe::new(sampler.clone(), 1);
        trace.into_iter().for_each(|block| probe.read(0, block * BLOCK, BLOCK));
        drop(probe);
        sampler.reuse()
    }

    fn trace(seed: u64, block: fn(u64, u64) -> u64) -> Vec<u64> {
        (0..READS).map(|at| block(at, mix(seed, at))).collect()
    }

    fn assert_follows(trace: &[u64], nodes: &[Reuse]) {
        for cache_blocks in [BLOCKS / 40, BLOCKS / 10, BLOCKS / 3, BLOCKS * 3 / 4, 2 * BLOCKS] {
            let (found, exact) =
                (miss_ratio(nodes, (cache_blocks * BLOCK) as f64), exact(trace, cache_blocks));
            assert!((found - exact).abs() < 0.05, "{cache_blocks} blocks: {found}, and exactly {exact}");
        }
    }

    #[test]
    fn the_curve_follows_an_exact_cache() {
        let even: fn(u64, u64) -> u64 = |_, random| random % BLOCKS;
        let zipf = |_, random| (BLOCKS as f64).powf(random as f64 / u64::MAX as f64) as u64;
        let hot_spot = |_, random| (random >> 8) % if random % 10 < 9 { BLOCKS / 16 } else { BLOCKS };
        let a_loop = |at, _| at % (BLOCKS / 2);
        let beside_a_scan =
            |at: u64, random| if at.is_multiple_of(5) { BLOCKS + at / 5 } else { random % 8192 };
        for (seed, block) in (1..).zip([even, zipf, hot_spot, a_loop, beside_a_scan]) {
            // A quarter of the usual sample, so that it fills and the threshold falls.
            let trace = trace(seed, block);
            assert_follows(&trace, &[sample(&Arc::new(Sampler::new(2048)), trace.iter().copied())]);
        }
    }

    #[test]
    fn like_nodes_add_up_to_one_cache() {
        let trace = trace(9, |_, random| (random >> 8) % if random % 10 < 8 { BLOCKS / 8 } else { BLOCKS });
        let part =
            |node| sample(&Arc::default(), trace.iter().copied().filter(|block| block / 32 % 3 == node));
        assert_follows(&trace, &[0, 1, 2].map(part));
    }

    #[test]
    fn the_working_set_leaves_out_what_is_read_once() {
        let reads = (0..200_000).map(|at| if at % 2 == 0 { BLOCKS + at / 2 } else { at / 2 % 4096 });
        let found = estimate(&[sample(&Arc::default(), reads)], 1, Some(1 << 20));
        // Between two reads of a hot block, as much again of the scan passes through the cache.
        assert!((30 << 20..36 << 20).contains(&found.working_set_bytes), "{}", found.working_set_bytes);
        assert_eq!((found.touched_bytes >> 20, found.read_bytes), (406, 200_000 * BLOCK));
        assert!(found.miss_ratio.unwrap() > 0.99 && found.curve.last().unwrap().miss_ratio < 0.53);
        assert_eq!(estimate(&[sample(&Arc::default(), 0..BLOCKS)], 1, None).working_set_bytes, 0);
        assert!(estimate(&[Reuse::default()], 1, None).curve.is_empty());
    }

    #[test]
    fn writes_and_long_reads_give_no_hits() {
        let sampler = Arc::new(Sampler::default());
        let probe = Probe::new(sampler.clone(), 1);
        sample(&sampler, 0..4096);
        probe.read(0, 0, 1 << 20);
        probe.write(0, 0, 1024 * BLOCK);
        probe.write(0, u64::MAX, 1);
        assert_eq!(sample(&sampler, 0..4096).miss_ratio(1e9), 5.0 / 8.0);
    }

    #[test]
    fn the_past_fades() {
        let sampler = Arc::new(Sampler::new(1024));
        assert!(sample(&sampler, 0..8 * BLOCKS).touched_bytes > (7 * BLOCKS * BLOCK) as f64);
        for _ in 0..8 {
            sampler.age();
            sample(&sampler, 0..4096);
        }
        assert_eq!(sample(&sampler, 0..4096).touched_bytes, (4096 * BLOCK) as f64);
    }
}
