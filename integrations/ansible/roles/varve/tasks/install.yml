---
- name: List the installed packages
  ansible.builtin.command: dpkg-query --show --showformat '${db:Status-Status}:${Package}\n'
  register: varve_installed
  changed_when: false

- name: Install the programs that Varve runs
  vars:
    varve_present: "{{ varve_installed.stdout_lines | map('replace', 'installed:', '') | list }}"
    varve_missing: "{{ varve_programs | list | difference(varve_present) }}"
  when: varve_missing | length > 0
  block:
    # Only for those that were not there: the others' services may be in use.
    - name: Keep Debian from starting them
      ansible.builtin.command: systemctl mask {{ item }}.service # noqa: command-instead-of-module
      loop: "{{ varve_missing | map('extract', varve_programs) | flatten }}"
      changed_when: true

    - name: Install them
      ansible.builtin.apt:
        name: "{{ varve_missing }}"
        install_recommends: false
        update_cache: true

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ varve_package }}"
    dest: /var/cache/varve.deb
    mode: "0644"

# Ansible's apt module would pass over another build of the same version. The node goes on running.
- name: Install the package
  ansible.builtin.command: dpkg --force-confold --install /var/cache/varve.deb
  changed_when: true
