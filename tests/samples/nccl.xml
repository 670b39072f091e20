<system version="1">
  <cpu numaid="0" affinity="0000ffff" vendor="AuthenticAMD">
    <pci busid="0000:01:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:03:00.0" class="0x030200" vendor="0x10de" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu sm="80"><nvlink target="0000:04:00.0" count="12" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:04:00.0" class="0x030200" vendor="0x10de" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu sm="80"><nvlink target="0000:03:00.0" count="12" tclass="0x030200"/></gpu>
      </pci>
    </pci>
  </cpu>
</system>
