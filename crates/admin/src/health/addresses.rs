//! Findings about floating addresses.

use super::{Findings, Severity};

impl Findings<'_> {
    pub(super) fn check_addresses(&mut self) {
        for info in &self.report.addresses {
            let (ip, obstacle) = (info.address, info.obstacles.first_key_value());
            let advice = "Mend that, or remove the address with `varve address remove`.";
            if info.node.is_none() {
                let why =
                    obstacle.map_or("none is ready".to_owned(), |(node, why)| format!("on {node}, {why}"));
                self.add(
                    Severity::Warning,
                    "address_unheld",
                    format!("No node holds the floating address {ip}: {why}."),
                    advice,
                );
            } else if let Some((node, why)) = obstacle {
                self.add(
                    Severity::Notice,
                    "address_limited",
                    format!("{node} could not take over {ip}: {why}."),
                    advice,
                );
            }
        }
    }
}
