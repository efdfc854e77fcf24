//! The operational keys, and what comes of them. No I/O.

use crate::text::number;

/// The most data that a PDU may bring.
pub const MOST_SEGMENT_BYTES: u32 = 1 << 20;
const FIRST_BURST_BYTES: u32 = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub header_digest: bool,
    pub data_digest: bool,
    /// The most data that the initiator takes in a PDU.
    pub segment_bytes: u32,
    pub burst_bytes: u32,
    pub first_burst_bytes: u32,
    pub immediate_data: bool,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            header_digest: false,
            data_digest: false,
            segment_bytes: 8192,
            burst_bytes: 256 << 10,
            first_burst_bytes: 64 << 10,
            immediate_data: true,
        }
    }
}

impl Terms {
    /// The answer to an offer. A declaration gets none.
    pub fn negotiate(&mut self, key: &str, value: &str) -> Option<String> {
        let length = number(value).filter(|bytes| (512..1 << 24).contains(bytes));
        let flag = ["No", "Yes"].contains(&value).then_some(value);
        let digest = |is_on: &mut bool| {
            let chosen = value.split(',').find(|choice| ["None", "CRC32C"].contains(choice))?;
            *is_on = chosen != "None";
            Some(chosen.to_owned())
        };
        let least = |field: &mut u32, most: u32| {
            *field = length?.min(most);
            Some(field.to_string())
        };
        let fixed = |answer: &str| number(value).map(|_| answer.to_owned());
        let answer = match key {
            "InitiatorName" | "InitiatorAlias" | "TargetName" | "SessionType" => return None,
            "MaxRecvDataSegmentLength" => match least(&mut self.segment_bytes, u32::MAX) {
                Some(_) => return None,
                None => None,
            },
            "HeaderDigest" => digest(&mut self.header_digest),
            "DataDigest" => digest(&mut self.data_digest),
            "MaxBurstLength" => least(&mut self.burst_bytes, varve_fabric::MAX_TRANSFER_BYTES),
            "FirstBurstLength" => least(&mut self.first_burst_bytes, FIRST_BURST_BYTES),
            "ImmediateData" => flag.inspect(|&flag| self.immediate_data = flag == "Yes").map(str::to_owned),
            "InitialR2T" | "DataPDUInOrder" | "DataSequenceInOrder" => flag.map(|_| "Yes".to_owned()),
            "IFMarker" | "OFMarker" | "RDMAExtensions" => flag.map(|_| "No".to_owned()),
            "IFMarkInt" | "OFMarkInt" => None,
            "MaxConnections" | "MaxOutstandingR2T" | "iSCSIProtocolLevel" => fixed("1"),
            "ErrorRecoveryLevel" | "DefaultTime2Retain" => fixed("0"),
            "DefaultTime2Wait" => {
                number(value).filter(|&seconds| seconds <= 3600).map(|seconds| seconds.to_string())
            }
            "TaskReporting" => value.split(',').find(|&choice| choice == "RFC3720").map(str::to_owned),
            _ => Some("NotUnderstood".to_owned()),
        };
        Some(answer.unwrap_or_else(|| "Reject".to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_offer_takes_a_length_out_of_its_bounds(
            key in "MaxRecvDataSegmentLength|MaxBurstLength|FirstBurstLength",
            value in "(0x)?[0-9]{0,11}|.{0,4}",
        ) {
            let mut terms = Terms::default();
            terms.negotiate(&key, &value);
            prop_assert!((512..1 << 24).contains(&terms.segment_bytes));
            prop_assert!((512..=varve_fabric::MAX_TRANSFER_BYTES).contains(&terms.burst_bytes));
            prop_assert!((512..=FIRST_BURST_BYTES).contains(&terms.first_burst_bytes));
        }
    }
}
