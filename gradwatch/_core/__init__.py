"""What all backends share: options, records, the schedule, the monitor and the Check protocol."""
