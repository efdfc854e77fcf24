---
varve_cli: varve --dir /var/lib/varve
varve_retries: "{{ varve_wait_seconds | int // 2 + 1 }}"

# What a node runs with. It is written last, so a run that is interrupted is taken up again by the next.
varve_record_path: /var/lib/varve/ansible.json
varve_wanted:
  package: "{{ varve_package_file.stat.checksum }}"
  flags: >-
    {{ (['--with-smb' if varve_smb | bool else '--without-smb']
        + ['--listen', varve_listen, '--node-name', varve_node_name]
        + (['--rack', varve_rack] if varve_rack | string | length else [])
        + varve_flags) | map('string') | list }}
varve_recorded: "{{ varve_record.stdout | default('{}', true) | from_json }}"
varve_drive_flags: "{{ ['--drive='] | product(varve_drives) | map('join') | list }}"

# Each with the services that Debian would start for it, and that Varve runs by itself.
varve_programs: >-
  {{ {'etcd-server': ['etcd'], 'fuse3': [], 'smartmontools': []}
     | combine({'samba': ['smbd', 'nmbd'], 'samba-vfs-modules': [], 'libnss-wrapper': []}
               if varve_smb | bool else {}) }}
