use crate::{EXAMPLE, MOST_NODES, Plan, Resource, Spec, plan, read, varve};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

const NODE: &str =
    "[node]\nthreads = 16\nmemory = 128 GiB\nport_speed = 25 Gbit\nprice = 5000\npower = 400 W\n";
const SSD: &str = "[ssd]\nsize = 10 TB\nper_node = 4\nread_iops = 500k\nwrite_iops = 100k\n\
    read_speed = 3 GB/s\nwrite_speed = 2 GB/s\nprice = 1000\n";
const HDD: &str = "[hdd]\nsize = 20 TB\nper_node = 10\nread_iops = 100\nwrite_iops = 100\n\
    read_speed = 200 MB/s\nwrite_speed = 200 MB/s\n";

/// `rest` begins inside the workload, and has semicolons for new lines.
fn spec(rest: &str) -> Spec {
    read(format!("{NODE}{SSD}[[workload]]\n{}", rest.replace("; ", "\n")).as_bytes()).unwrap()
}

fn used(plan: &Plan, resource: Resource) -> f64 {
    plan.all_up.uses.iter().find(|one| one.resource == resource).unwrap().used
}

fn assert_near(found: f64, expected: f64, share: f64) {
    assert!((found / expected - 1.0).abs() <= share, "{found} is not within {share} of {expected}");
}

/// For each run, the model's error in percent, and the bottleneck that it names.
fn errors(file: &str) -> Vec<(i32, Resource)> {
    let check = |spec: &Spec| {
        let outlook = plan(spec).all_up;
        let run = &outlook.workloads[0];
        (((run.most_iops / run.iops - 1.0) * 100.0).round() as i32, outlook.rate_limit.unwrap())
    };
    read(file.as_bytes()).unwrap().each().iter().map(check).collect()
}

/// The first two runs of each calibrate. The misses are pinned too, since docs/sizing.md reports them.
#[test]
fn the_published_clusters_come_out_as_documented() {
    use Resource::{Clients, Cpu, Network};
    assert_eq!(
        errors(include_str!("../examples/micron.toml")),
        [(0, Cpu), (0, Cpu), (9, Cpu), (0, Cpu), (9, Cpu), (1, Cpu), (76, Clients), (311, Network)]
    );
    assert_eq!(
        errors(include_str!("../examples/gigabyte.toml")),
        [(0, Cpu), (0, Cpu), (6, Network), (64, Network)]
    );
}

#[test]
fn a_terabyte_a_second_is_read_by_one_cluster_and_written_by_several() {
    let plans: Vec<_> =
        read(include_bytes!("../examples/terabyte.toml")).unwrap().each().iter().map(plan).collect();
    assert!(plans[0].fits && plans[0].bottleneck == Resource::Network);
    assert!(plans[1..].iter().all(|plan| !plan.fits && plan.bottleneck == Resource::Etcd));
}

#[test]
fn write_amplification_follows_what_was_measured() {
    for (fill, measured) in [(0.5, 1.55), (0.7, 2.75), (0.8, 4.75)] {
        assert_near(varve::write_amplification(fill), measured, 0.03);
    }
}

#[test]
fn capacity_counts_protection_fill_growth_and_a_spare() {
    // 100 TB in three copies at 70% full takes 430 TB, which is 10.8 nodes of 40 TB.
    let copies = plan(&spec("capacity = 100 TB; [rack]; power = 2 kW; price = 10k"));
    assert_eq!((copies.nodes, copies.bottleneck, copies.racks), (12, Resource::Capacity, 3));
    assert_eq!((copies.ssds.unwrap().count, copies.cost), (48, Some(12.0 * 9000.0 + 30_000.0)));
    assert_eq!(plan(&spec("capacity = 100 TB; protect = ec:4+2")).nodes, 7);
    assert_eq!(
        plan(&spec("capacity = 25 TB; growth = 100%; [cluster]; years = 2; spare_nodes = 0")).nodes,
        11
    );
    assert_eq!(plan(&spec("capacity = 1 TB; protect = ec:8+3")).nodes, 12);
}

#[test]
fn given_nodes_say_what_they_do() {
    let reads = "capacity = 1 TB; protect = copies:2; iops = 100k; reads = 100%; block_size = 4k";
    let alone = plan(&spec(&format!("{reads}; [software]; read_cpu = 100 us")).with_nodes(1));
    assert!(alone.fits && alone.spares_lost.is_none());
    assert_near(used(&alone, Resource::Cpu), 10.0 / 16.0, 1e-9);
    assert_near(alone.all_up.workloads[0].most_iops, 128_000.0, 1e-9);
    assert_eq!(alone.all_up.workloads[0].least_datasets, 13);
    assert!(plan(&spec(reads).with_nodes(2)).problems[0].contains("needs 3 nodes"));
}

#[test]
fn more_nodes_do_not_speed_up_one_volume() {
    let one = plan(&spec("capacity = 1 TB; iops = 100k; reads = 0%; block_size = 4k; datasets = 1"));
    assert!(!one.fits && one.bottleneck == Resource::DatasetCore && one.nodes < 10);
}

#[test]
fn reads_that_miss_the_flash_load_the_disks() {
    let hybrid = |working_set: &str| {
        let load = "capacity = 100 TB; iops = 2000; reads = 100%; block_size = 4k";
        plan(&spec(&format!("{load}; working_set = {working_set}; {HDD}")).with_nodes(4))
    };
    assert_eq!(used(&hybrid("1 TB"), Resource::Hdd), 0.0);
    // The flash would hold 104 TB, but four nodes' memory can index only 2 TiB of it.
    let large = hybrid("4 TiB");
    assert_near(large.all_up.cache_hit_share.unwrap(), 0.5, 0.02);
    assert_near(used(&large, Resource::Hdd), 0.25, 0.03);
}

#[test]
fn a_latency_target_adds_nodes_unless_it_is_out_of_reach() {
    let load = "capacity = 1 TB; iops = 1M; reads = 100%; block_size = 4k";
    let costs = "[software]; read_cpu = 22 us; hop_cpu = 55 us";
    let [free, tight, hopeless] = ["1 s", "0.6 ms", "10 us"]
        .map(|latency| plan(&spec(&format!("{load}; latency = {latency}; {costs}"))));
    assert!(tight.fits && tight.nodes > free.nodes && tight.bottleneck == Resource::Latency);
    assert!(!hopeless.fits && hopeless.nodes == free.nodes);
}

#[test]
fn the_choice_of_drives_is_the_cheapest() {
    let chosen = plan(&read(EXAMPLE.as_bytes()).unwrap());
    assert!(chosen.fits, "{:?}", chosen.problems);
    for (ssds, hdds) in (1..=4).flat_map(|ssds| (1..=12).map(move |hdds| (ssds, hdds))) {
        let fixed = EXAMPLE
            .replace("most_per_node = 4", &format!("per_node = {ssds}"))
            .replace("most_per_node = 12", &format!("per_node = {hdds}"));
        let other = plan(&read(fixed.as_bytes()).unwrap());
        assert!(!other.fits || other.cost >= chosen.cost);
    }
}

prop_compose! {
    fn any_spec()(
        (terabytes, iops, reads) in (1..3000, 0..2_000_000, 0..=100),
        (block, protect) in ("4k|16k|128k|1M", "copies:[1-3]|ec:[248]\\+[12]"),
        (pattern, hot, is_hybrid, spares) in ("random|sequential", 0..=100, any::<bool>(), 0..3),
    ) -> Spec {
        spec(&format!(
            "capacity = {terabytes} TB; iops = {iops}; reads = {reads}%; block_size = {block}; protect = {protect}; \
             pattern = {pattern}; working_set = {hot}%; [cluster]; spare_nodes = {spares}; {}",
            if is_hybrid { HDD } else { "" }
        ))
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_plan_is_enough_and_has_no_node_too_many(spec in any_spec()) {
        let found = plan(&spec);
        let worst = found.spares_lost.as_ref().unwrap_or(&found.all_up);
        let is_enough = worst.uses.iter().all(|one| one.fits() || one.resource == Resource::Etcd);
        prop_assert!(is_enough || found.nodes == MOST_NODES);
        if found.nodes > 2 {
            prop_assert!(!plan(&spec.with_nodes(found.nodes - 1)).fits);
        }
    }

    #[test]
    fn more_work_never_takes_fewer_nodes(spec in any_spec(), (data, rate) in (1.0..3.0, 1.0..3.0)) {
        let mut more = spec.clone();
        more.workloads[0].capacity_bytes *= data;
        more.workloads[0].iops *= rate;
        prop_assert!(plan(&more).nodes >= plan(&spec).nodes);
    }

    #[test]
    fn a_workload_cut_in_two_takes_the_same(spec in any_spec()) {
        let mut halves = spec.clone();
        let half = &mut halves.workloads[0];
        [&mut half.capacity_bytes, &mut half.working_set_bytes, &mut half.iops].into_iter().for_each(|of| *of /= 2.0);
        halves.workloads.push(halves.workloads[0].clone());
        prop_assert_eq!(plan(&halves).nodes, plan(&spec).nodes);
    }
}
