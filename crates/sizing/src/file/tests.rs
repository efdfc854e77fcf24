use super::*;
use crate::{EXAMPLE, plan};
use proptest::prelude::*;

fn changed(from: &str, to: &str) -> String {
    assert!(EXAMPLE.contains(from), "{from}");
    EXAMPLE.replacen(from, to, 1)
}

fn close(found: f64, expected: f64) -> bool {
    (found - expected).abs() <= expected * 1e-12
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let wide =
        |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{EXAMPLE}").encode_utf16().flat_map(bytes).collect();
    let mut opens = false;
    let mut curl = |c| {
        opens ^= c == '"';
        if c == '"' { ['”', '“'][usize::from(opens)] } else { c }
    };
    let texts = [
        format!("\u{feff}{EXAMPLE}"),
        EXAMPLE.replace('\n', "\r\n"),
        EXAMPLE.replace('\n', "\r"),
        format!("```toml\n{EXAMPLE}```"),
        EXAMPLE.replace(' ', "\u{a0}").replace("ec:4+2", "EC: 4 + 2"),
        EXAMPLE.chars().map(&mut curl).collect(),
        EXAMPLE.replace('"', ""),
        EXAMPLE.replace("_000", ",000"),
        EXAMPLE.replace("block_size", "Block-Size").replace("[node]", "[Node]"),
        changed("price = 7000", "price = $7,000.00 # list"),
        changed("\"70%\"", "70/30"),
    ];
    let latin = [b"# Gr\xf6\xdfe\n", EXAMPLE.as_bytes()].concat();
    let files = texts.map(String::into_bytes).into_iter().chain([
        wide(u16::to_le_bytes),
        wide(u16::to_be_bytes),
        latin,
    ]);
    for file in files {
        assert_eq!(read(&file), read(EXAMPLE.as_bytes()), "{}", String::from_utf8_lossy(&file));
    }
    assert!(read(EXAMPLE.as_bytes()).is_ok());
}

#[test]
fn quantities_are_read_as_data_sheets_write_them() {
    let check = |parse: fn(&str) -> q::Parsed<f64>, expected: f64, texts: &[&str]| {
        for text in texts {
            assert!(parse(text).is_ok_and(|found| close(found, expected)), "{text}: {:?}", parse(text));
        }
    };
    check(
        q::size,
        7.68e12,
        &["7.68 TB", "7.68tb", "7,68 TB", "7,680 GB", "7 680 GB", "7.680,0 GB", "7'680 GB"],
    );
    check(q::size, 1024f64.powi(4), &["1 TiB", "1T", "1024 Gi"]);
    check(q::binary_size, 4096.0, &["4 KB", "4k", "4 KiB", "4096", "4,096 bytes"]);
    check(
        q::link,
        25e9 / 8.0,
        &["25 Gbit", "25GbE", "25 Gb/s", "25 gbps", "25G", "25,000 Mbit/s", "3.125 GB/s"],
    );
    check(q::bandwidth, 2e9, &["2 GB/s", "2 gb/s", "2,000 MBps", "16 Gb/s", "16 Gbit/s"]);
    check(q::number, 1.5e6, &["1,500,000", "1.500.000", "1_500_000", "1.5M", "1500k IOPS", "1.5e6"]);
    check(q::seconds, 5e-4, &["0.5 ms", "0,500 ms", ".5ms", "500 µs", "500us"]);
    for text in ["", "TB", "10", "-1 TB", "1.2.3 TB", "1,23,456 TB", "1 2 TB", "10 TB each", "inf", "1 Tbit"]
    {
        assert!(q::size(text).is_err(), "{text}");
    }
}

#[test]
fn a_mistake_names_its_line_and_what_to_write() {
    for (from, to, advice) in [
        ("capacity = \"40 TB\"", "capcity = \"40 TB\"", "did you mean `capacity`?"),
        ("capacity = \"40 TB\"", "capacity = 40", "like \"7.68 TB\""),
        ("capacity = \"40 TB\"", "capacity = \"40 TB", "cannot read"),
        ("capacity = \"40 TB\"", "capacity: 40 TB", "key = \"value\""),
        ("capacity = \"40 TB\"", "name = \"again\"", "already set on line 4"),
        ("capacity = \"40 TB\"", "NAME = \"again\"", "already set on line 4"),
        ("iops = 200_000", "iops = 200.000", "write 200000"),
        ("iops = 200_000", "iops = -5", "like 200000"),
        ("iops = 200_000", "iops = [1, 2]", "one value"),
        ("iops = 200_000", "threads = 4", "belongs under [node]"),
        ("reads = \"70%\"", "reads = 0.7", "like \"70%\""),
        ("reads = \"70%\"", "reads = \"170%\"", "from 0% to 100%"),
        ("reads = \"70%\"", "throughput = \"1 GB/s\"", "not both"),
        ("working_set = \"10%\"", "working_set = \"1 PB\"", "more than the capacity"),
        ("\"ec:4+2\"", "\"raid6\"", "ec:K+M"),
        ("threads = 32", "threads = 2.5", "whole number"),
        ("[ssd]", "[sdd]", "did you mean"),
        ("[rack]", "[node]", "already begun"),
    ] {
        let line = EXAMPLE.lines().position(|line| line.contains(from)).unwrap() + 1;
        let mistake = read(changed(from, to).replace('\n', "\r\n").as_bytes()).unwrap_err();
        assert!(mistake.line == Some(line) && mistake.message.contains(advice), "{to}: {mistake}");
    }
}

#[test]
fn what_is_missing_is_named_at_its_table() {
    for (from, line) in [("block_size = \"8 KiB\"", 3), ("block_size = \"4 MiB\"", 15), ("threads = 32", 32)]
    {
        let mistake = read(changed(from, "").as_bytes()).unwrap_err();
        assert_eq!(mistake.line, Some(line), "{mistake}");
        assert!(mistake.message.contains(from.split(' ').next().unwrap()), "{mistake}");
    }
    assert!(read(b"").unwrap_err().message.contains("no [[workload]]"));
}

#[test]
fn limits_hold() {
    assert!(read(&vec![b'#'; MOST_FILE_BYTES + 1]).unwrap_err().message.contains("64 KiB"));
    assert!(read("[[workload]]\n".repeat(33).as_bytes()).unwrap_err().message.contains("1 to 32"));
    let wide = changed("most_per_node = 4 ", "most_per_node = 99 ").replace("node = 12", "node = 99");
    assert!(read(wide.as_bytes()).unwrap_err().message.contains("choices"));
    for nested in ["a = ".to_owned() + &"[".repeat(60_000), "a = ".to_owned() + &"{a=".repeat(20_000)] {
        assert_eq!(read(nested.as_bytes()).unwrap_err().line, Some(1));
    }
    for dotted in ["a.".repeat(30_000) + "a = 1", format!("[{}a]", "a.".repeat(30_000))] {
        assert_eq!(read(dotted.as_bytes()).unwrap_err().line, Some(1));
    }
}

proptest! {
    #![proptest_config(crate::tests::seeded(300))]

    #[test]
    fn a_damaged_file_gives_a_plan_or_a_line(
        edits in prop::collection::vec((0..EXAMPLE.len(), 0..6usize, "[0-9a-zé“µ\\[\\]{}\"'=.,#% \n]{0,3}"), 1..3),
    ) {
        let mut bytes = EXAMPLE.as_bytes().to_vec();
        for (at, length, text) in edits {
            bytes.splice(at.min(bytes.len())..(at + length).min(bytes.len()), text.bytes());
        }
        let lines = bytes.split(|&byte| byte == b'\n').count();
        match read(&bytes) {
            Ok(spec) => prop_assert!(plan(&spec.with_nodes(9)).all_up.uses.iter().all(|one| one.used.is_finite())),
            Err(mistake) => prop_assert!(mistake.line.is_none_or(|line| (1..=lines).contains(&line))),
        }
    }

    #[test]
    fn no_quantity_panics_or_is_negative(text in "[0-9.,_' +-]{0,8}[ a-zA-Zµİ/%$€]{0,6}") {
        for parse in [q::size, q::binary_size, q::link, q::bandwidth, q::seconds, q::read_share, q::price] {
            prop_assert!(parse(&text).ok().is_none_or(|number| number.is_finite() && number >= 0.0));
        }
    }

    #[test]
    fn grouped_digits_keep_their_value(number in 1..10u64.pow(14), mark in "[,_' \u{a0}\u{202f}]") {
        let digits = number.to_string();
        let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(|group| str::from_utf8(group).unwrap()).collect();
        prop_assert_eq!(q::number(&groups.join(&mark)), Ok(number as f64));
    }
}
